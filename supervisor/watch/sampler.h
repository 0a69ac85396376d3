#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>

#include "base/event_loop.h"
#include "host/ipc/journal.h"
#include "host/memory_pools.h"
#include "host/rank_cgroups.h"
#include "supervisor/cleanup/janitor.h"
#include "supervisor/job_spec.h"
#include "supervisor/policy/events.h"
#include "supervisor/watch/rank_sample.h"

namespace rankrun {

// Looks at the ranks' trees, on a thread of its own because a read of /proc can wait for as long
// as a process is stuck. It drives the MemoryWatch and reads the journal.
class Sampler {
 public:
  using OnSamples = std::function<void(const std::map<int, RankSample>&)>;

  // The callbacks are called on the loop, and only with news of the current attempt.
  Sampler(EventLoop& loop, const JobSpec& spec, const Janitor& janitor, MemoryPools pools,
          std::function<void(Event)> on_event, OnSamples on_samples);
  // Leaves a thread that is stuck behind.
  ~Sampler();

  Status Start();
  // Budgets are for the job, and not for its preflight.
  void BeginAttempt(bool is_preflight);
  void NoteUnifiedGpuUse(UnifiedGpuUse use);
  void Follow(int rank, ProcessId keeper, pid_t leader);

  // Of this attempt: its leaders, and others seen in the last minute.
  std::set<pid_t> RecentPids() const;
  // /dev/shm at its fullest in the last few seconds, since a rank's death frees much of it.
  std::optional<ShmSpace> TightestShm() const;
  // Adds to the evidence if the kernel's OOM killer caused this end.
  void ExplainOomKill(event::RankExited& exited) const;

 private:
  class Worker;
  std::shared_ptr<Worker> worker_;
};

}  // namespace rankrun
