#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "host/ipc/journal.h"
#include "host/memory_pools.h"
#include "host/rank_cgroups.h"
#include "supervisor/job_spec.h"
#include "supervisor/policy/memory_story.h"
#include "supervisor/watch/rank_meter.h"

namespace rankrun {

// Holds the ranks to their RAM budgets, guards the node, and looks for leaks. The sampler's thread
// owns it.
class MemoryWatch {
 public:
  struct Rank {
    RankMeter meter;
    Bytes budget = 0;
    BudgetGauge gauge;
    History history;
    Instant poll_at;
    Instant read_at;
    Duration reading_cost{};
    Bytes last_total = 0;
    int false_alarms = 0;
    bool condemned = false;
  };

  MemoryWatch(MemorySpec spec, int ranks, MemoryPools pools, std::optional<RankCgroups> cgroups,
              std::function<void(Event)> report);

  void BeginAttempt();
  void Follow(int rank, pid_t keeper, pid_t leader);
  // Looks at whatever is due, and returns when to come again. `owned` gives the journal's objects.
  Instant Tick(const std::function<OwnedObjects()>& owned, bool journal_changed);

  std::map<int, Rank>& ranks() { return ranks_; }
  const MemoryPools& pools() const { return pools_; }

 private:
  void CountNamedShared(const OwnedObjects& objects);
  void CheckBudget(int number, Rank& rank);
  void Confirm(int number, Rank& rank);
  std::optional<Usage> Read(int number, Rank& rank);
  bool MayRead(const Rank& rank, int cost_multiple) const;
  Duration GuardNode(const std::vector<MemoryPool>& pools);
  void ActOnShortage(const MemoryPool& pool);
  bool JobIsMainUser(const MemoryPool& pool, Bytes job) const;
  Bytes FloorOf(const MemoryPool& pool) const;
  void Forecast(const std::vector<MemoryPool>& pools);
  void ForecastForJob(const History& history, Bytes limit, const std::string& name, bool of_shared);
  MemoryScene SceneOf(int number, const Usage& usage) const;

  MemorySpec spec_;
  int rank_count_;
  MemoryPools pools_;
  std::optional<RankCgroups> cgroups_;
  std::function<void(Event)> report_;
  Bytes share_of_node_;

  std::map<int, Rank> ranks_;
  Instant began_;
  Instant guard_at_;
  Instant act_on_shortage_at_;
  std::map<int, Bytes> named_shared_;
  Bytes shared_when_counted_ = 0;
  History job_history_;
  History shared_history_;
  ForecastGate forecasts_;
  bool said_shortage_ = false;
};

}  // namespace rankrun
