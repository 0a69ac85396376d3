#include "supervisor/watch/leak_watch.h"

#include <algorithm>

#include "host/ipc/object.h"

namespace rankrun {

void LeakWatch::BeginAttempt() {
  began_ = Clock::now();
  job_history_ = shared_history_ = {};
}

void LeakWatch::Check(const MemoryPool& tightest, Bytes floor) {
  const Instant now = Clock::now();
  Usage job;
  for (const auto& [number, rank] : ranks_) {
    const Usage usage = rank.meter.Solid();
    job.own += usage.total() - usage.shared;
    job.shared += usage.shared;
  }
  job_history_.Add(now, job);
  shared_history_.Add(now, {.shared = job.shared});
  if (ranks_.empty() || !forecasts_.Due(now, now - began_)) return;

  for (const auto& [number, rank] : ranks_) {
    const std::optional<Leak> leak =
        rank.budget > 0 ? rank.history.FindLeak(rank.budget) : std::nullopt;
    if (!leak || rank.condemned || rank.meter.Solid().total() > rank.budget ||
        !forecasts_.Admits(*leak))
      continue;
    MemoryScene scene = rank.Scene(rank.meter.Solid());
    scene.trend = leak->trend;
    report_(LeakNotice(scene, *leak, BudgetName(Resource::kRam, rank.budget)));
  }
  ForecastForJob(job_history_, job.total() + tightest.available - floor,
                 fmt::format("the limit of {} ({})", tightest.name, FormatSize(tightest.limit)),
                 false);
  if (const std::optional<ShmSpace> space = job.shared > 0 ? ReadShmSpace() : std::nullopt) {
    ForecastForJob(shared_history_, job.shared + space->free,
                   fmt::format("the size of /dev/shm ({})", FormatSize(space->size)), true);
  }
}

// Ranks fill the node together, so the forecast is the job's and names the rank that grows most.
void LeakWatch::ForecastForJob(const History& history, Bytes limit, const std::string& name,
                               bool of_shared) {
  const std::optional<Leak> leak = history.FindLeak(limit);
  if (!leak) return;
  const auto trend_of = [&](const WatchedRank& rank) {
    return rank.history.FindTrend(leak->trend.over).value_or(Trend());
  };
  const auto& [number, rank] = *std::ranges::max_element(ranks_, {}, [&](const auto& entry) {
    const Usage growth = trend_of(entry.second).growth;
    return of_shared ? growth.shared : growth.total();
  });
  MemoryScene scene = rank.Scene(rank.meter.Solid());
  scene.trend = trend_of(rank);
  if (forecasts_.Admits({*scene.trend})) report_(LeakNotice(scene, *leak, name));
}

}  // namespace rankrun
