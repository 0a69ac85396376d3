#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "supervisor/diagnose/memory/rank_memory.h"
#include "supervisor/model/amount.h"

namespace rankrun {

// Picks the largest rank when the machine or a cgroup is about to run out, if the job is to blame.
class NodeGuard {
 public:
  // The size of every process that is not the job's. It is asked for only if that decides.
  using OutsiderSizes = std::function<std::vector<Bytes>()>;

  NodeGuard(std::optional<Amount> min_free, Instant now) : min_free_(min_free), began_(now) {}

  Bytes FloorOf(const PoolSample& pool) const;
  Duration NextInterval(const std::vector<PoolSample>& pools) const;
  // Those to read before Judge, since copied pages show only in a reading.
  std::vector<int> RanksToRead(const PoolSample& pool, const RankMemories& ranks,
                               Instant now) const;
  std::optional<Shortage> Judge(const PoolSample& pool, RankMemories& ranks,
                                const OutsiderSizes& outsiders, Instant now);

 private:
  bool IsShort(const PoolSample& pool, const RankMemories& ranks, Instant now) const;

  std::optional<Amount> min_free_;
  Instant began_;
  Instant judge_again_at_;
  bool has_blamed_others_ = false;
};

}  // namespace rankrun
