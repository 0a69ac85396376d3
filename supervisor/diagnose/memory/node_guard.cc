#include "supervisor/diagnose/memory/node_guard.h"

#include <algorithm>
#include <utility>

namespace rankrun {

namespace {

Bytes HeldIn(const PoolSample& pool, const RankMemory& rank) {
  return rank.total() + (pool.is_machine ? rank.on_unified_gpu : 0);
}

Bytes HeldIn(const PoolSample& pool, const RankMemories& ranks) {
  Bytes sum = 0;
  for (const auto& [number, rank] : ranks) sum += HeldIn(pool, rank);
  return sum;
}

bool IsMainUser(Bytes job, Bytes held, const NodeGuard::OutsiderSizes& outsiders) {
  if (job < held / 4 || job >= held / 2) return job >= held / 2;
  // Among many users, the main one is the largest.
  Bytes unseen = held - job;  // other containers' and files in tmpfs: it may all be one user's
  for (const Bytes other : outsiders()) {
    if (other >= job) return false;
    unseen -= other;
  }
  return unseen < job;
}

}  // namespace

Bytes NodeGuard::FloorOf(const PoolSample& pool) const {
  if (pool.limit == 0) return 0;
  if (min_free_) return min_free_->Of(pool.limit);
  // A machine freezes long before it is full. A cgroup does not, and jobs are sized to fill one.
  return pool.is_machine ? std::clamp(pool.limit / 20, 32 * kMiB, 1 * kGiB)
                         : std::clamp(pool.limit / 32, 16 * kMiB, 256 * kMiB);
}

Duration NodeGuard::NextInterval(const std::vector<PoolSample>& pools) const {
  Duration interval = kLongestInterval;
  for (const PoolSample& pool : pools) {
    if (const Bytes floor = FloorOf(pool); floor > 0)
      interval = std::min(interval, TimeToUse(pool.available - floor / 2));
  }
  return interval;
}

bool NodeGuard::IsShort(const PoolSample& pool, const RankMemories& ranks, Instant now) const {
  // What an earlier victim holds is about to be free.
  for (const auto& [number, rank] : ranks) {
    if (rank.is_being_killed && rank.latest.processes > 0) return false;
  }
  return FloorOf(pool) > 0 && pool.available < FloorOf(pool) && now >= judge_again_at_;
}

std::vector<int> NodeGuard::RanksToRead(const PoolSample& pool, const RankMemories& ranks,
                                        Instant now) const {
  std::vector<int> unclear;
  if (!IsShort(pool, ranks, now) || 2 * HeldIn(pool, ranks) >= pool.held) return unclear;
  for (const auto& [number, rank] : ranks) {
    if (!rank.latest.is_exact && rank.MayRead(rank.false_alarms == 0 ? 0 : 20))
      unclear.push_back(number);
  }
  return unclear;
}

std::optional<Shortage> NodeGuard::Judge(const PoolSample& pool, RankMemories& ranks,
                                         const OutsiderSizes& outsiders, Instant now) {
  if (!IsShort(pool, ranks, now)) return std::nullopt;
  const auto largest = std::ranges::max_element(ranks, {}, [&](const auto& entry) {
    return entry.second.is_being_killed ? 0 : HeldIn(pool, entry.second);
  });
  if (largest == ranks.end() || largest->second.is_being_killed) return std::nullopt;
  Shortage shortage{pool, FloorOf(pool), HeldIn(pool, ranks)};
  if (!IsMainUser(shortage.job_total, pool.held, outsiders)) {
    judge_again_at_ = now + 100ms;
    const bool is_news = now - began_ >= 1s && !std::exchange(has_blamed_others_, true);
    return is_news ? std::optional(shortage) : std::nullopt;
  }
  RankMemory& rank = largest->second;
  rank.is_being_killed = true;
  shortage.victim_total = HeldIn(pool, rank);
  const Bytes on_gpu = shortage.victim_total - rank.total();
  shortage.victim =
      on_gpu > rank.total() ? MemoryUse{Resource::kVram, rank.id, {.own = on_gpu}} : rank.Use();
  return shortage;
}

}  // namespace rankrun
