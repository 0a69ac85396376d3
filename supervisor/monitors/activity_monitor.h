#pragma once

#include <functional>
#include <map>
#include <vector>

#include "base/background.h"
#include "supervisor/keeper/keeper_pool.h"
#include "supervisor/monitors/memory_monitor.h"
#include "supervisor/policy/attempt.h"
#include "supervisor/policy/detectors/activity.h"
#include "supervisor/policy/stacks.h"

namespace rankrun {

// Keeps, on the loop, the latest of what this node's ranks are doing, and gets their stacks.
class ActivityMonitor {
 public:
  struct Rank {
    SampledRank latest;
    ActivityTracker activity;
  };
  struct Stack {
    int local_rank = 0;
    RankStack stack;
    StackProblem problem = StackProblem::kNone;
  };
  using OnStacks = std::function<void(const std::vector<Stack>&)>;

  ActivityMonitor(EventLoop& loop, const KeeperPool& keepers, const RunResources& resources)
      : keepers_(keepers), resources_(resources), background_(loop) {}

  void BeginAttempt(const Attempt& attempt, int first_rank);
  void Add(int rank, const SampledRank& sampled, Bytes teed);
  void OnResumed();
  // Of the ranks that are running.
  void GetStacks(OnStacks then);

  std::vector<Rank>& ranks() { return ranks_; }
  const std::vector<Rank>& ranks() const { return ranks_; }

 private:
  const KeeperPool& keepers_;
  const RunResources& resources_;
  Background background_;
  const Attempt* attempt_ = nullptr;
  int first_rank_ = 0;
  std::vector<Rank> ranks_;
  std::vector<OnStacks> awaiting_stacks_;
};

}  // namespace rankrun
