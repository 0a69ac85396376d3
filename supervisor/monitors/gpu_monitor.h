#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/awaiter.h"
#include "base/console.h"
#include "base/event_loop.h"
#include "host/gpu/gpu_probe.h"
#include "supervisor/job_spec.h"
#include "supervisor/policy/detectors/gpu_release.h"
#include "supervisor/policy/detectors/vram.h"
#include "supervisor/policy/events.h"
#include "supervisor/report/memory_diagnosis.h"
#include "supervisor/sampling/gpu_sampler.h"

namespace rankrun {

// Takes the driver's answers to the GPU detectors, without ever depending on an answer.
class GpuMonitor {
 public:
  struct Handlers {
    std::function<std::optional<int>(pid_t)> rank_of;
    std::function<std::set<pid_t>()> job_pids;
    std::function<std::optional<InnerRank>(pid_t)> inner_rank_of;
    std::function<void(MemoryFinding)> finding;
    std::function<void(UnifiedGpuUse)> unified_memory;
  };
  using OnRelease = std::function<void(std::vector<std::string> still_held)>;

  GpuMonitor(EventLoop& loop, const JobSpec& spec, Console& console, Handlers handlers);

  void BeginAttempt(bool is_preflight);
  void NoteStartups(const std::map<int, Startup>& by_slot) { startups_ = by_slot; }
  // Calls back with the driver's next sample, and those of the one before that it lacks: a rank
  // that has just failed may be gone from it. It waits a second at most.
  void SampleNow(std::function<void(const DriverSample&)> then);
  VramCurve CurveOf(bool is_inner, int local_rank) const {
    return (is_inner ? inner_vram_ : vram_).CurveOf(local_rank);
  }
  // Once the job's processes are gone, waits for the driver to release their memory.
  void AwaitRelease(Duration patience, bool before_restart, OnRelease then);
  // Shortens that wait.
  void Hurry(Duration patience);

  const DriverSample& latest() const { return latest_; }
  std::map<int, Outlook> Outlooks() const { return vram_.Outlooks(); }
  std::map<int, Outlook> InnerOutlooks() const { return inner_vram_.Outlooks(); }
  // The driver's error events on the job's GPUs in this attempt.
  const std::vector<std::string>& xids() const { return xids_; }

 private:
  struct Release {
    ReleaseWait wait;
    OnRelease then;
    ReleaseState state;
  };

  void StartProbe();
  void ReplaceProbe(const std::string& problem);
  void Ask();
  void OnAnswer();
  void Report(const std::vector<VramDetector::Finding>& findings);
  void CannotEnforce(VramUnenforced why) {
    Report((per_inner_rank_ ? inner_vram_ : vram_).CannotEnforce(std::move(why)));
  }
  void CheckVram(DriverSample sample);
  void SayBusyGpus(Duration answer_took);
  void NoteXids(const std::vector<XidEvent>& xids);
  void CheckRelease(const DriverSample& sample);
  void FinishRelease();

  EventLoop& loop_;
  const Environment& environment_;
  Console& console_;
  Handlers handlers_;
  GpuSampler sampler_;
  VramDetector vram_;
  VramDetector inner_vram_;
  bool per_inner_rank_;
  bool is_preflight_ = false;
  int probe_deaths_ = 0;  // since the last answer
  std::optional<GpuProbe> probe_;
  std::optional<FdWatcher> answers_;
  std::optional<Instant> asked_at_;  // of the question that is open
  Timer ask_again_{loop_, [this] { Ask(); }};
  Timer stop_waiting_{loop_, [this] { FinishRelease(); }};
  Timer overdue_{loop_, [this] { CannotEnforce({VramUnenforced::Reason::kNoAnswer}); }};
  Timer start_probe_{loop_, [this] { StartProbe(); }};
  std::optional<Release> release_;
  std::map<int, Startup> startups_;
  DriverSample latest_;
  Awaiter next_sample_{loop_};
  std::vector<std::string> xids_;
};

}  // namespace rankrun
