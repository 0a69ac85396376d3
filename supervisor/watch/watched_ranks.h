#pragma once

#include <map>
#include <optional>

#include "host/ipc/journal.h"
#include "supervisor/policy/memory_story.h"
#include "supervisor/watch/rank_meter.h"

namespace rankrun {

// The measure of what looking costs. Wall time would make a busy machine space the looks out.
Duration ThreadCpuTime();

// One rank's meter, and what has been made of its readings in this attempt.
struct WatchedRank {
  int number = 0;
  RankMeter meter;
  Journal* journal = nullptr;  // null if the job records nothing
  Bytes budget = 0;
  BudgetGauge gauge;
  bool recycles = false;
  History history;
  Instant poll_at;
  Instant read_at;
  Duration reading_cost{};
  Bytes last_total = 0;
  Bytes unified_gpu = 0;
  int false_alarms = 0;
  bool condemned = false;

  // Whether this multiple of the last reading's cost has passed since.
  bool MayRead(int cost_multiple) const;
  // Whether an estimate is reason enough for a reading. Loaders that allocate and free all the time
  // look like growth, so each false alarm makes the next reading wait four times as long.
  bool IsTrusted() const { return MayRead(false_alarms == 0 ? 0 : 1 << (2 * false_alarms)); }
  MemoryScene Scene(const Usage& usage) const;
};

using WatchedRanks = std::map<int, WatchedRank>;

// An exact reading of one of the ranks. For a kill, all the machine's processes are asked what they
// hold.
std::optional<Usage> ReadRank(WatchedRank& rank, const WatchedRanks& all, bool is_for_kill = false);

// How soon `room` could be used up.
inline constexpr Duration kShortestInterval = 30ms;
inline constexpr Duration kLongestInterval = 1s;
Duration TimeToUse(Bytes room, Duration shortest = kShortestInterval);

}  // namespace rankrun
