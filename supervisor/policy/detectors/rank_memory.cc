#include "supervisor/policy/detectors/rank_memory.h"

#include <algorithm>

namespace rankrun {

void RankMemory::Add(const MemoryReading& reading) {
  latest = reading.after;
  read_at = latest.at;
  reading_cost = reading.cost;
  if (!reading.is_valid) return;
  history.AddAfterGap(read_at, latest.usage);
  const Bytes confirmed = reading.before.usage.total();
  const Bytes suspected = reading.before.upper_estimate - confirmed;
  if (suspected <= 0) return;
  const bool was_true = total() - confirmed > std::max(suspected / 4, kMiB);
  false_alarms = was_true ? 0 : std::min(false_alarms + 1, 5);
}

void RankMemory::Record() {
  if (!MayBeCopying()) history.Add(latest.at, latest.usage);
}

bool RankMemory::MayBeCopying() const {
  return latest.upper_estimate - total() > std::max(16 * kMiB, total() / 32);
}

MemorySnapshot RankMemory::Snapshot() const {
  return {.rank = rank, .usage = latest.usage, .trend = history.FindTrend(), .recycles = recycles};
}

Outlook RankMemory::OutlookWith(Bytes room_on_node) const {
  return {total(), budget, budget > 0 ? std::min(budget - total(), room_on_node) : room_on_node,
          history.SteadyRate()};
}

Duration TimeToUse(Bytes room, Duration shortest) {
  // Faster than one process touches new huge pages.
  constexpr double kFastestGrowth = 24.0 * kGiB;
  const double seconds = std::min(static_cast<double>(room) / kFastestGrowth, 1.0);
  return std::clamp(FromSeconds(seconds), shortest, kLongestInterval);
}

}  // namespace rankrun
