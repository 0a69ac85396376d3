#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/console.h"
#include "base/event_loop.h"
#include "host/gpu_probe.h"
#include "supervisor/job_spec.h"
#include "supervisor/watch/vram_watch.h"

namespace rankrun {

// Follows the GPUs through the probe, without ever depending on an answer.
class GpuWatch {
 public:
  // `job_pids` gives the pids that the job has, or had a moment ago.
  GpuWatch(EventLoop& loop, const JobSpec& spec, Console& console,
           std::function<std::set<pid_t>()> job_pids, VramWatch vram,
           std::function<void(UnifiedGpuUse)> on_unified_memory);

  void BeginAttempt(bool is_preflight);

  // Once the job's processes are gone, waits for the driver to release their memory. `then`
  // hears what is still held after `patience`. Before a restart it also waits a little for
  // memory that the driver attributes to nobody.
  void AwaitRelease(Duration patience, bool before_restart,
                    std::function<void(std::vector<std::string>)> then);
  // Shortens that wait.
  void Hurry(Duration patience);
  const VramWatch& vram() const { return vram_; }
  // The driver's error events on the job's GPUs in this attempt.
  const std::vector<std::string>& xids() const { return xids_; }

 private:
  struct Release {
    Instant began;
    Instant give_up_at;
    bool before_restart = false;
    std::function<void(std::vector<std::string>)> then;
    std::vector<std::string> held;
  };

  void StartProbe();
  void ReplaceProbe(const std::string& problem);
  void Ask();
  void OnAnswer();
  void NoteXids(const std::vector<XidEvent>& xids);
  void OnFirstSnapshot(const GpuSnapshot& snapshot);
  void CheckRelease(const GpuSnapshot& snapshot);
  std::vector<std::string> HeldByJob(const GpuSnapshot& snapshot) const;
  std::vector<Gpu> GpusOfJob(const GpuSnapshot& snapshot) const;
  void FinishRelease();

  EventLoop& loop_;
  const JobSpec& spec_;
  Console& console_;
  std::function<std::set<pid_t>()> job_pids_;
  VramWatch vram_;
  std::function<void(UnifiedGpuUse)> on_unified_memory_;
  bool is_preflight_ = false;
  int probe_deaths_ = 0;  // since the last answer
  std::optional<GpuProbe> probe_;
  std::optional<Watch> answers_;
  std::optional<Instant> asked_at_;  // of the question that is open
  Timer ask_again_;
  Timer stop_waiting_;
  Timer overdue_;
  Timer start_probe_{loop_, [this] { StartProbe(); }};
  std::optional<GpuSnapshot> first_;  // without the job's own processes
  std::optional<Release> release_;
  std::vector<std::string> xids_;
};

}  // namespace rankrun
