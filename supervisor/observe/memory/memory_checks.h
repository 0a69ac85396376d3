#pragma once

#include "host/memory/rank_cgroups.h"
#include "supervisor/diagnose/memory/budget.h"
#include "supervisor/diagnose/memory/leak.h"
#include "supervisor/diagnose/memory/node_guard.h"
#include "supervisor/keeper/keeper_handle.h"
#include "supervisor/model/job_spec.h"
#include "supervisor/model/snapshot.h"
#include "supervisor/observe/memory/tree_sampler.h"

namespace rankrun {

// What GPUs without memory of their own have taken of the machine's.
struct UnifiedGpuUse {
  std::map<int, Bytes> by_slot;
  Bytes by_all = 0;  // strangers included
};

// A living row of the table of ranks.
struct WatchedRank {
  RankId id;
  ProcessId root;  // the keeper, or the rank itself if a command has started it
  Startup startup;
  KeeperHandle keeper;

  bool operator==(const WatchedRank& other) const {
    return std::tie(id, root, startup) == std::tie(other.id, other.root, other.startup);
  }
};

// Takes samples to the budget, the node guard and the forecast, and gets what those ask for. A rank
// can take a gigabyte in 50 ms, so this runs beside the sampling and not on the loop.
class MemoryChecks {
 public:
  MemoryChecks(MemorySpec spec, int slots, Bytes node_size, TreeSampler& sampler,
               std::optional<RankCgroups> cgroups, std::function<void(News)> report);

  void BeginAttempt(bool has_budgets);
  // Keeps what is known of those that stay. `pythons` counts the command's, but for helpers.
  void Watch(const std::vector<WatchedRank>& ranks, int pythons);
  // Checks whatever is due, or all, and returns when to come again.
  Instant Run(bool samples_all, const std::optional<UnifiedGpuUse>& unified);

  const RankMemory& MemoryOf(int row) const { return (row < slots_ ? trees_ : inner_).at(row); }
  Outlook OutlookOf(int row) const { return MemoryOf(row).OutlookWith(room_per_tree_); }

 private:
  struct Check {
    KeeperHandle keeper;
    Instant sample_at;
    Instant report_renewal_at;
    Fd freeze;
  };

  Bytes BudgetOf(const RankId& rank, int inner_ranks, int pythons) const;
  bool InnerRanksHaveBudgets() const { return spec_.per_inner_rank && !inner_.empty(); }
  MemoryUse Narrowed(const MemoryUse& use, bool by_growth) const {
    return use.of.is_tree() ? NarrowToRank(use, inner_, by_growth) : use;
  }
  Duration CheckRank(RankMemory& rank);
  Duration CheckNode(const std::vector<MemoryPool>& measured,
                     const std::optional<UnifiedGpuUse>& unified);

  MemorySpec spec_;
  int slots_;
  Bytes share_of_node_;
  TreeSampler& sampler_;
  std::optional<RankCgroups> cgroups_;
  std::function<void(News)> report_;
  bool has_budgets_ = true;
  RankMemories trees_;
  RankMemories inner_;  // these are held to budgets, and to nothing else
  std::map<int, Check> checks_;
  std::optional<BudgetDetector> budgets_;
  NodeGuard guard_;
  LeakDetector leaks_;
  Instant check_node_at_;
  Bytes room_per_tree_ = 0;  // before the node guard acts
  bool has_reported_hidden_ = false;
};

}  // namespace rankrun
