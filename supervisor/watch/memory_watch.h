#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "host/ipc/journal.h"
#include "host/memory_pools.h"
#include "host/rank_cgroups.h"
#include "supervisor/job_spec.h"
#include "supervisor/watch/leak_watch.h"
#include "supervisor/watch/named_shared.h"
#include "supervisor/watch/node_guard.h"

namespace rankrun {

// Holds the ranks to their RAM budgets, and drives the node guard and the forecasts. The sampler's
// thread owns it.
class MemoryWatch {
 public:
  // `journal` may be null. It has only claims unless `is_preloaded`.
  MemoryWatch(MemorySpec spec, int ranks, MemoryPools pools, std::optional<RankCgroups> cgroups,
              std::shared_ptr<Journal> journal, bool is_preloaded,
              std::function<void(Event)> report);

  void BeginAttempt(bool has_budgets);
  void NoteUnifiedGpuUse(const UnifiedGpuUse& use) { unified_gpu_use_ = use; }
  void Follow(int rank, ProcessId keeper, LeftRunning left_running);
  // Looks at whatever is due, and returns when to come again.
  Instant Tick();

  WatchedRanks& ranks() { return ranks_; }
  // How much every rank could grow before the node guard acts.
  Bytes room_per_rank() const { return room_per_rank_; }
  const MemoryPools& pools() const { return pools_; }

 private:
  MemoryPool Allocation() const;
  void TakeNewSegments();
  std::optional<Usage> Read(WatchedRank& rank, bool is_for_kill = false);
  void CheckBudget(WatchedRank& rank);
  void Confirm(WatchedRank& rank);

  MemorySpec spec_;
  int rank_count_;
  MemoryPools pools_;
  std::optional<RankCgroups> cgroups_;
  std::shared_ptr<Journal> journal_;
  bool is_preloaded_;
  std::function<void(Event)> report_;
  JobStart start_ = JobStart::Now();
  Bytes share_of_node_;

  WatchedRanks ranks_;
  NodeGuard guard_;
  LeakWatch leaks_;
  bool has_budgets_ = true;
  bool said_unmeasured_ = false;
  std::optional<UnifiedGpuUse> unified_gpu_use_;
  Instant guard_at_;
  Bytes room_per_rank_ = 0;
  NamedShared named_shared_;
  Bytes unmeasured_ = 0;
  Instant measure_all_at_;
  int full_measurements_ = 0;
  Bytes shared_when_counted_ = 0;
};

}  // namespace rankrun
