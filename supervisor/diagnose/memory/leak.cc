#include "supervisor/diagnose/memory/leak.h"

#include <algorithm>

namespace rankrun {

namespace {

// Ranks fill the node together, so the forecast is the job's and names the rank that grows most.
MemoryUse FastestGrower(const RankMemories& ranks, Duration over, bool of_shared) {
  const auto trend_of = [&](const RankMemory& rank) {
    return rank.history.FindTrend(over).value_or(Trend());
  };
  const auto fastest = std::ranges::max_element(ranks, {}, [&](const auto& entry) {
    const Usage growth = trend_of(entry.second).growth;
    return of_shared ? growth.shared : growth.total();
  });
  MemoryUse use = fastest->second.Use();
  use.trend = trend_of(fastest->second);
  return use;
}

}  // namespace

void LeakDetector::BeginAttempt(Instant now) {
  began_ = now;
  job_history_ = shared_history_ = {};
}

std::vector<LeakFound> LeakDetector::Observe(const RankMemories& trees,
                                             const RankMemories& budgeted,
                                             const PoolSample& tightest, Bytes floor,
                                             const std::optional<PoolSample>& shm, Instant now) {
  using Limit = LeakFound::Limit;
  Usage job;
  for (const auto& [number, rank] : trees) {
    job.own += rank.total() - rank.latest.usage.shared;
    job.shared += rank.latest.usage.shared;
  }
  // The job's steps have begun once any rank's have.
  Startup startup;
  for (const auto& [number, rank] : trees) {
    if (!startup.steps_began_at() && rank.startup.uses_torch) startup = rank.startup;
  }
  job_history_.Follow(startup);
  shared_history_.Follow(startup);
  job_history_.Add(now, job);
  // Not all shared memory is in /dev/shm.
  const Bytes in_shm = shm ? std::min(job.shared, shm->limit - shm->available) : 0;
  shared_history_.Add(now, {.shared = in_shm});
  if (trees.empty() || !gate_.Due(now, now - began_)) return {};

  std::vector<LeakFound> found;
  for (const auto& [number, rank] : budgeted) {
    if (rank.budget == 0 || rank.is_being_killed || rank.total() > rank.budget) continue;
    if (const std::optional<Leak> leak = rank.history.FindLeak(rank.budget)) {
      found.push_back({rank.Use(), *leak, Limit::kBudget, rank.budget});
      found.back().use.trend = leak->trend;
    }
  }
  if (const auto leak = job_history_.FindLeak(job.total() + tightest.available - floor))
    found.push_back({FastestGrower(trees, leak->trend.over, false), *leak, Limit::kPool,
                     tightest.limit, tightest.name});
  if (const auto leak =
          in_shm > 0 ? shared_history_.FindLeak(in_shm + shm->available) : std::nullopt)
    found.push_back({FastestGrower(trees, leak->trend.over, true), *leak, Limit::kShm, shm->limit});
  return found;
}

}  // namespace rankrun
