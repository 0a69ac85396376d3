#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "supervisor/watch/watched_ranks.h"

namespace rankrun {

// Stops the largest rank when the machine or a cgroup is about to run out, if the job is to blame.
class NodeGuard {
 public:
  NodeGuard(std::optional<Amount> min_free, WatchedRanks& ranks, std::function<void(Event)> report)
      : min_free_(min_free), ranks_(ranks), report_(std::move(report)) {}

  // Returns how soon to look again.
  Duration Check(const std::vector<MemoryPool>& pools);
  Bytes FloorOf(const MemoryPool& pool) const;

 private:
  void ActOnShortage(const MemoryPool& pool);
  bool JobIsMainUser(const MemoryPool& pool, Bytes job) const;

  std::optional<Amount> min_free_;
  WatchedRanks& ranks_;
  std::function<void(Event)> report_;
  Instant began_ = Clock::now();
  Instant act_on_shortage_at_;
  bool said_shortage_ = false;
};

}  // namespace rankrun
