#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>

#include "base/event_loop.h"
#include "host/memory/memory_pools.h"
#include "supervisor/cleanup/run_resources.h"
#include "supervisor/keeper/keeper_handle.h"
#include "supervisor/policy/detectors/findings.h"
#include "supervisor/policy/events.h"
#include "supervisor/report/memory_diagnosis.h"

namespace rankrun {

struct SampledRank {
  RankSample sample;
  Outlook ram;
};

struct Samples {
  std::map<int, SampledRank> slots;
  std::map<int, SampledRank> inner;  // by local rank
};

// Runs the sampling of the ranks' trees and the checks on it, on a thread of its own, because a
// read of /proc can wait for as long as a process is stuck. A thread that is stuck is left behind.
class MemoryMonitor {
 public:
  using OnSamples = std::function<void(const Samples&)>;

  // The callbacks are called on the loop, and only with news of the current attempt.
  MemoryMonitor(EventLoop& loop, const JobSpec& spec, const RunResources& resources,
                MemoryPools pools, std::function<void(MemoryFinding)> on_finding,
                OnSamples on_samples);
  ~MemoryMonitor();

  Status Start();
  // Budgets are for the job, and not for its preflight.
  void BeginAttempt(bool is_preflight);
  void NoteUnifiedGpuUse(UnifiedGpuUse use);
  void Follow(int rank, KeeperHandle keeper, pid_t leader);
  // The living ranks that the command has started, and how many Pythons it has but for helpers.
  void FollowInner(std::vector<std::pair<InnerRank, ProcessId>> ranks, int pythons);
  void NoteStartups(const std::map<int, Startup>& by_slot);
  // Also counts reads and writes from now on, as under --hang-timeout.
  void SampleTransfers();

  // Of this attempt: its leaders, and others seen in the last minute.
  std::set<pid_t> RecentPids() const;
  // /dev/shm at its fullest in the last few seconds, since a rank's death frees much of it.
  std::optional<ShmSpace> TightestShm() const;
  // Adds to the evidence if the kernel's OOM killer caused this end.
  void ExplainOomKill(event::RankExited& exited, const Annotator& annotate) const;

 private:
  struct Shared;
  class Worker;

  Mailbox mailbox_;
  MemoryPools pools_;
  std::optional<RankCgroups> cgroups_;
  int64_t oom_kills_at_start_ = 0;
  std::vector<std::pair<InnerRank, ProcessId>> followed_inner_;
  std::shared_ptr<Shared> shared_;
  std::shared_ptr<Worker> worker_;
};

}  // namespace rankrun
