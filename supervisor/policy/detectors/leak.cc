#include "supervisor/policy/detectors/leak.h"

#include <algorithm>

namespace rankrun {

namespace {

// Ranks fill the node together, so the forecast is the job's and names the rank that grows most.
MemorySnapshot FastestGrower(const RankMemories& ranks, Duration over, bool of_shared) {
  const auto trend_of = [&](const RankMemory& rank) {
    return rank.history.FindTrend(over).value_or(Trend());
  };
  const auto fastest = std::ranges::max_element(ranks, {}, [&](const auto& entry) {
    const Usage growth = trend_of(entry.second).growth;
    return of_shared ? growth.shared : growth.total();
  });
  MemorySnapshot snapshot = fastest->second.Snapshot();
  snapshot.trend = trend_of(fastest->second);
  return snapshot;
}

}  // namespace

void LeakDetector::BeginAttempt(Instant now) {
  began_ = now;
  job_history_ = shared_history_ = {};
}

std::vector<LeakFound> LeakDetector::Observe(const RankMemories& ranks, const PoolSample& tightest,
                                             Bytes floor, const std::optional<PoolSample>& shm,
                                             Instant now) {
  using Limit = LeakFound::Limit;
  Usage job;
  for (const auto& [number, rank] : ranks) {
    job.own += rank.total() - rank.latest.usage.shared;
    job.shared += rank.latest.usage.shared;
  }
  // The job's steps have begun once any rank's have.
  Startup startup;
  for (const auto& [number, rank] : ranks) {
    if (!startup.steps_began_at() && rank.startup.uses_torch) startup = rank.startup;
  }
  job_history_.Follow(startup);
  shared_history_.Follow(startup);
  job_history_.Add(now, job);
  // Not all shared memory is in /dev/shm.
  const Bytes in_shm = shm ? std::min(job.shared, shm->limit - shm->available) : 0;
  shared_history_.Add(now, {.shared = in_shm});
  if (ranks.empty() || !gate_.Due(now, now - began_)) return {};

  std::vector<LeakFound> found;
  for (const auto& [number, rank] : ranks) {
    if (rank.budget == 0 || rank.is_being_killed || rank.total() > rank.budget) continue;
    if (const std::optional<Leak> leak = rank.history.FindLeak(rank.budget)) {
      found.push_back({rank.Snapshot(), *leak, Limit::kBudget, rank.budget});
      found.back().snapshot.trend = leak->trend;
    }
  }
  if (const auto leak = job_history_.FindLeak(job.total() + tightest.available - floor))
    found.push_back({FastestGrower(ranks, leak->trend.over, false), *leak, Limit::kPool,
                     tightest.limit, tightest.name});
  if (const auto leak =
          in_shm > 0 ? shared_history_.FindLeak(in_shm + shm->available) : std::nullopt)
    found.push_back({FastestGrower(ranks, leak->trend.over, true), *leak, Limit::kShm, shm->limit});
  std::erase_if(found, [&](const LeakFound& one) { return !gate_.Admits({*one.snapshot.trend}); });
  return found;
}

}  // namespace rankrun
