#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/units.h"
#include "host/environment.h"
#include "supervisor/history/history.h"

namespace rankrun {

// Writes a run's history line by line as it happens, into its log folder and into the user's past
// runs, each on a thread of its own. A full or stuck disk costs that history and nothing else.
class Recorder {
 public:
  // An empty path is left out.
  Recorder(const std::string& log_folder, const std::string& past_run_folder,
           const Environment& environment);
  ~Recorder();

  bool is_on() const { return !writers_.empty(); }
  bool keeps_logs() const { return logs_ != nullptr; }
  bool keeps_past_run() const { return past_run_ != nullptr; }
  void AddEvent(Json event);
  // `make_row` is called only if one is due.
  void AddRow(const std::function<MemoryRow()>& make_row);
  // Into the log folder.
  void AddFile(const std::string& path, std::string text);
  // Into the past runs.
  void AddEnding(const Json& ending);
  // Runs `work` on their thread, once the run's folder is there. Returns whether it has room for
  // that.
  bool InPastRun(std::function<void(const std::string& folder)> work);
  void PrunePastRuns();

  // Whether all is written that is worth waiting for so long after the job's end.
  bool IsFlushed(Duration waited) const;
  bool has_lost_lines() const;

 private:
  class Writer;

  std::shared_ptr<Writer> Start(const std::string& folder, mode_t mode);

  std::vector<std::shared_ptr<Writer>> writers_;
  std::shared_ptr<Writer> logs_;
  std::shared_ptr<Writer> past_run_;
  std::string past_run_folder_;
  std::shared_ptr<std::atomic<bool>> is_pruning_ = std::make_shared<std::atomic<bool>>();
  Instant began_ = Clock::now();
};

}  // namespace rankrun
