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
#include "supervisor/report/memory_diagnosis.h"
#include "supervisor/sampling/tree_sampler.h"

namespace rankrun {

// Takes samples to the budget, the node guard and the forecast, and gets what those ask for.
class MemoryChecks {
 public:
  MemoryChecks(MemorySpec spec, int ranks, Bytes node_size, TreeSampler& sampler,
               std::optional<RankCgroups> cgroups, std::function<void(MemoryFinding)> report);

  // Findings about the whole command then name one of these.
  void NarrowTo(const MemoryChecks& inner) { inner_ = &inner.ranks_; }
  void BeginAttempt(bool has_budgets);
  void Follow(int rank, KeeperHandle keeper);
  // Keeps what is known of those that stay. These are held to budgets, and to nothing else.
  void FollowInner(const std::vector<InnerRank>& ranks, const KeeperHandle& keeper);
  // Under --per-rank, the whole command has a budget for each of its Pythons, and so one that holds
  // if it starts no ranks.
  void NotePythons(int count);
  void NoteStartups(const std::map<int, Startup>& by_slot);
  // Looks at whatever is due, or at all, and returns when to come again.
  Instant Run(bool samples_all, const std::optional<UnifiedGpuUse>& unified);

  const RankMemories& ranks() const { return ranks_; }
  Outlook OutlookOf(int rank) const { return ranks_.at(rank).OutlookWith(room_per_rank_); }

 private:
  struct Tree {
    KeeperHandle keeper;
    Instant sample_at;
    Instant tell_of_renewal_at;
    Fd freeze;
  };

  Bytes BudgetOf(int rank, int sharers) const;
  MemorySnapshot Narrowed(const MemorySnapshot& snapshot, bool by_growth) const;
  bool InnerRanksHaveBudgets() const {
    return spec_.per_inner_rank && inner_ != nullptr && !inner_->empty();
  }
  Duration CheckRank(RankMemory& rank);
  Duration CheckNode(const std::vector<MemoryPool>& measured,
                     const std::optional<UnifiedGpuUse>& unified);

  MemorySpec spec_;
  int rank_count_;
  Bytes share_of_node_;
  TreeSampler& sampler_;
  std::optional<RankCgroups> cgroups_;
  std::function<void(MemoryFinding)> report_;
  const RankMemories* inner_ = nullptr;
  bool is_of_inner_ranks_ = false;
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
