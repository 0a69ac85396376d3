#pragma once

#include "supervisor/diagnose/memory/forecast.h"

namespace rankrun {

// What is known of one rank's RAM in this attempt. The budget, the node guard and the forecast
// share it.
struct RankMemory {
  RankId id;
  Bytes budget = 0;
  Bytes renew_at = 0;

  MemorySample latest;
  Bytes on_unified_gpu = 0;  // which takes it from the machine, though no process shows that
  Startup startup;
  History history;
  Instant read_at;
  Duration reading_cost{};
  int false_alarms = 0;
  bool is_being_killed = false;

  Bytes total() const { return latest.usage.total(); }
  void Add(const MemoryReading& reading);
  // Adds the latest sample to the history, unless a reading is needed to tell how it got there.
  void Record();
  // Whether the counters leave noticeable growth open.
  bool MayBeCopying() const;
  // Whether this multiple of the last reading's cost has passed since.
  bool MayRead(int cost_multiple) const {
    return latest.at - read_at >= reading_cost * cost_multiple;
  }
  // Whether an estimate is reason enough for a reading. Loaders that allocate and free all the time
  // look like growth, so each false alarm makes the next reading wait four times as long.
  bool IsTrusted() const { return MayRead(false_alarms == 0 ? 0 : 1 << (2 * false_alarms)); }
  MemoryUse Use() const;
  Outlook OutlookWith(Bytes room_on_node) const;
};
using RankMemories = std::map<int, RankMemory>;  // by row

// Narrows a use of a whole command to the one of its ranks that grows or holds most.
// It stays as it is if the ranks have little to do with it.
MemoryUse NarrowToRank(const MemoryUse& whole, const RankMemories& inner, bool by_growth);

// How soon `room` could be used up.
inline constexpr Duration kShortestInterval = 30ms;
inline constexpr Duration kLongestInterval = 1s;
Duration TimeToUse(Bytes room, Duration shortest = kShortestInterval);

}  // namespace rankrun
