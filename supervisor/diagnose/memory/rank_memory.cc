#include "supervisor/diagnose/memory/rank_memory.h"

#include <algorithm>

namespace rankrun {

namespace {

Bytes NoticeableOf(Bytes total) { return std::max(16 * kMiB, total / 32); }

}  // namespace

void RankMemory::Add(const MemoryReading& reading) {
  latest = reading.after;
  read_at = latest.at;
  reading_cost = reading.cost;
  if (!reading.is_valid) return;
  history.AddAfterGap(read_at, latest.usage);
  const Bytes confirmed = reading.before.usage.total();
  const Bytes suspected = reading.before.upper_estimate - confirmed;
  if (suspected <= 0) return;
  // The neighbours' growth is suspected too, and must not hide the rank's own.
  const bool was_true =
      total() - confirmed > std::clamp(suspected / 4, kMiB, NoticeableOf(total()));
  false_alarms = was_true ? 0 : std::min(false_alarms + 1, 5);
}

void RankMemory::Record() {
  history.Follow(startup);
  if (!MayBeCopying()) history.Add(latest.at, latest.usage);
}

bool RankMemory::MayBeCopying() const {
  return latest.upper_estimate - total() > NoticeableOf(total());
}

MemoryUse RankMemory::Use() const {
  return {.of = id,
          .usage = latest.usage,
          .trend = history.RecentTrend(),

          .onset = history.OnsetOfUse()};
}

Outlook RankMemory::OutlookWith(Bytes room_on_node) const {
  return {total(), budget, budget > 0 ? std::min(budget - total(), room_on_node) : room_on_node,
          history.SteadyRate(), room_on_node};
}

MemoryUse NarrowToRank(const MemoryUse& whole, const RankMemories& inner, bool by_growth) {
  Bytes all_held = 0;
  for (const auto& [number, rank] : inner) all_held += rank.total();
  if (whole.resource != Resource::kRam || inner.empty() || 2 * all_held < whole.usage.total())
    return whole;
  const auto weight = [&](const auto& entry) {
    const std::optional<Trend> trend =
        entry.second.history.FindTrend(whole.trend.value_or(Trend()).over);
    return by_growth ? trend.value_or(Trend()).growth.total() : entry.second.total();
  };
  MemoryUse narrowed = std::ranges::max_element(inner, {}, weight)->second.Use();

  narrowed.whole = whole.usage.total();
  return narrowed;
}

Duration TimeToUse(Bytes room, Duration shortest) {
  // Faster than one process touches new huge pages.
  constexpr double kFastestGrowth = 24.0 * kGiB;
  const double seconds = std::min(static_cast<double>(room) / kFastestGrowth, 1.0);
  return std::clamp(FromSeconds(seconds), shortest, kLongestInterval);
}

}  // namespace rankrun
