#pragma once

#include <functional>
#include <memory>
#include <string>

#include "supervisor/report/history.h"

namespace rankrun {

// Writes a run's history into its log folder, line by line as it happens, on a thread of its own.
// A full or stuck disk costs the history and nothing else.
class Recorder {
 public:
  // Without a folder it does nothing.
  explicit Recorder(const std::string& folder);
  ~Recorder();

  bool is_on() const { return writer_ != nullptr; }
  void AddEvent(Json event);
  // `make_row` is called only if one is due.
  void AddRow(const std::function<MemoryRow()>& make_row);
  void AddFile(const std::string& path, std::string text);
  bool flushed() const;
  bool has_lost_lines() const;

 private:
  class Writer;
  std::shared_ptr<Writer> writer_;
  Instant sampled_at_;
};

}  // namespace rankrun
