#pragma once

#include "base/background.h"
#include "host/gpu/gpu_probe.h"
#include "supervisor/diagnose/memory/gpu_release.h"
#include "supervisor/model/job_spec.h"
#include "supervisor/model/snapshot.h"
#include "supervisor/observe/gpu_sampler.h"

namespace rankrun {

// Asks the driver, through its probe, without ever depending on an answer.
class GpuPoller {
 public:
  struct Handlers {
    std::function<JobTrees()> trees;
    std::function<void(News)> news;
  };

  // It keeps `node.gpus` and `node.gpus_at_start`.
  GpuPoller(EventLoop& loop, const JobSpec& spec, NodeSnapshot& node, Handlers handlers);

  void AskAfter(Duration delay) { ask_again_.SetAfter(delay); }
  const DriverSample& latest() const { return node_.gpus; }
  // Calls back with the driver's next sample, and those of the one before that it lacks: a rank
  // that has just failed may be gone from it. It waits a second at most.
  void SampleNow(std::function<void(const DriverSample&)> then);
  // Once the job's processes are gone, waits for the driver to release their memory.
  void AwaitRelease(Duration patience, bool before_restart,
                    std::function<void(const ReleaseState&)> then);
  // From now on the ranks see these GPUs, in this order.
  void Reseat(const std::vector<GpuSeat>& seats);
  // Shortens that wait.
  void Hurry(Duration patience);

 private:
  struct Release {
    ReleaseWait wait;
    std::function<void(const ReleaseState&)> then;
    ReleaseState state;
  };

  void StartProbe();
  void ReplaceProbe(const std::string& problem);
  void Ask();
  void OnAnswer();
  void OnSample(DriverSample sample, const std::string& problem);
  void FinishRelease();
  void ApplySeats(DriverSample& sample) const;

  EventLoop& loop_;
  const Environment& environment_;
  NodeSnapshot& node_;
  Handlers handlers_;
  std::shared_ptr<GpuSampler> sampler_;  // one thread at a time uses it
  Background background_{loop_};
  int probe_deaths_ = 0;  // since the last answer
  bool is_annotating_ = false;
  std::optional<GpuProbe> probe_;
  std::optional<FdWatcher> answers_;
  std::optional<Instant> asked_at_;  // of the question that is open
  Timer ask_again_{loop_, [this] { Ask(); }};
  Timer stop_waiting_{loop_, [this] { FinishRelease(); }};
  Timer overdue_{loop_,
                 [this] { handlers_.news(VramUnenforced{VramUnenforced::Reason::kNoAnswer}); }};
  Timer start_probe_{loop_, [this] { StartProbe(); }};
  std::optional<Release> release_;
  std::vector<GpuSeat> seats_;
  Awaiter next_sample_{loop_};
};

}  // namespace rankrun
