#pragma once

#include <optional>

#include "supervisor/watch/watched_ranks.h"

namespace rankrun {

// One rank's tree at one moment. Counts are running totals of the processes that it has now.
struct RankSample {
  char state = '?';
  int processes = 0;
  Duration cpu{};
  int64_t faults = 0;
  Bytes written = 0;      // by the main threads of the rank itself and its wrapper
  Bytes transferred = 0;  // by all; only if asked for
  Usage usage;
  Bytes budget = 0;
  Bytes room = 0;  // under the budget, or else on the node
  std::optional<double> bytes_per_second;
};

RankSample TakeSample(const WatchedRank& rank, Bytes room_on_node, bool with_transfers);

}  // namespace rankrun
