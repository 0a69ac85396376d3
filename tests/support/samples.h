#pragma once

#include "supervisor/policy/detectors/rank_memory.h"

namespace rankrun {

inline constexpr Instant kStart = Instant() + 1h;

// A rank of several processes, with sizes in MiB.
inline MemorySample SampleOf(Duration age, Bytes confirmed, Bytes upper_estimate = 0) {
  return {.at = kStart + age,
          .usage = {.own = confirmed * kMiB},
          .upper_estimate = std::max(confirmed, upper_estimate) * kMiB,
          .processes = 2};
}

inline RankMemories RanksOf(const std::vector<Bytes>& sizes, Duration age = 0s) {
  RankMemories ranks;
  for (int rank = 0; rank < std::ssize(sizes); ++rank)
    ranks[rank] = {.rank = rank, .latest = SampleOf(age, sizes[rank]), .read_at = kStart};
  return ranks;
}

}  // namespace rankrun
