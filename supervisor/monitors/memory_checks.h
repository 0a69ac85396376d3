#pragma once

#include <functional>
#include <map>
#include <optional>

#include "host/memory/rank_cgroups.h"
#include "supervisor/job_spec.h"
#include "supervisor/keeper/keeper_handle.h"
#include "supervisor/policy/detectors/budget.h"
#include "supervisor/policy/detectors/leak.h"
#include "supervisor/policy/detectors/node_guard.h"
#include "supervisor/policy/events.h"
#include "supervisor/sampling/tree_sampler.h"

namespace rankrun {

// Takes samples to the budget, the node guard and the forecast, and gets what those ask for.
class MemoryChecks {
 public:
  MemoryChecks(MemorySpec spec, int ranks, Bytes node_size, TreeSampler& sampler,
               std::optional<RankCgroups> cgroups, std::function<void(Event)> report);

  void BeginAttempt(bool has_budgets);
  void Follow(int rank, KeeperHandle keeper);
  // Looks at whatever is due, or at all, and returns when to come again.
  Instant Run(bool samples_all, const std::optional<UnifiedGpuUse>& unified);

  const RankMemories& ranks() const { return ranks_; }
  Outlook OutlookOf(int rank) const { return ranks_.at(rank).OutlookWith(room_per_rank_); }

 private:
  struct Tree {
    KeeperHandle keeper;
    Instant sample_at;
    Fd freeze;
  };

  Duration CheckRank(RankMemory& rank);
  Duration CheckNode(const std::vector<MemoryPool>& measured,
                     const std::optional<UnifiedGpuUse>& unified);

  MemorySpec spec_;
  int rank_count_;
  Bytes share_of_node_;
  TreeSampler& sampler_;
  std::optional<RankCgroups> cgroups_;
  std::function<void(Event)> report_;
  bool has_budgets_ = true;
  RankMemories ranks_;
  std::map<int, Tree> trees_;
  std::optional<BudgetDetector> budgets_;
  NodeGuard guard_;
  LeakDetector leaks_;
  Instant check_node_at_;
  Bytes room_per_rank_ = 0;  // before the node guard acts
  bool said_hidden_ = false;
};

}  // namespace rankrun
