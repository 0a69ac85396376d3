#pragma once

#include <functional>
#include <string>

#include "supervisor/watch/watched_ranks.h"

namespace rankrun {

// Forecasts when a leak of RAM will meet a budget, the node's limit or the size of /dev/shm.
class LeakWatch {
 public:
  LeakWatch(const WatchedRanks& ranks, std::function<void(Event)> report)
      : ranks_(ranks), report_(std::move(report)) {}

  void BeginAttempt();
  // `tightest` is the pool with the least available, of which `floor` is not to be used.
  void Check(const MemoryPool& tightest, Bytes floor);

 private:
  void ForecastForJob(const History& history, Bytes limit, const std::string& name, bool of_shared);

  const WatchedRanks& ranks_;
  std::function<void(Event)> report_;
  Instant began_;
  History job_history_;
  History shared_history_;
  ForecastGate forecasts_;
};

}  // namespace rankrun
