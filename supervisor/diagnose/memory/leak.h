#pragma once

#include <optional>
#include <vector>

#include "supervisor/diagnose/memory/rank_memory.h"

namespace rankrun {

// Forecasts when a leak of RAM will meet a budget, the node's limit or the size of /dev/shm.
class LeakDetector {
 public:
  void BeginAttempt(Instant now);
  // `budgeted` are the trees, or the ranks in them where those have the budgets. `tightest` is the
  // pool with the least available, of which `floor` is not to be used.
  std::vector<LeakFound> Observe(const RankMemories& trees, const RankMemories& budgeted,
                                 const PoolSample& tightest, Bytes floor,
                                 const std::optional<PoolSample>& shm, Instant now);

 private:
  Instant began_;
  History job_history_;
  History shared_history_;
  ForecastGate gate_;
};

}  // namespace rankrun
