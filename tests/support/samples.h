#pragma once

#include "supervisor/diagnose/memory/rank_memory.h"
#include "supervisor/model/events.h"

namespace rankrun {

inline constexpr Instant kStart = Instant() + 1h;

inline RankId IdOf(int rank) { return {rank, rank, rank, rank, 0, "node", 100 + rank}; }

// As the inquiry passes it on.
inline event::RankExited ExitOf(const RankId& id, ExitStatus status, Instant at,
                                FailureFacts facts) {
  facts.id = id;
  facts.status = status;
  facts.shell_code = status.shell_code();
  return {id.slot, status, at, std::move(facts)};
}

inline event::Trouble OverBudget(event::Trouble::Remedy remedy, int rank,
                                 bool climbed_steeply = false) {
  return {remedy,
          {.kind = CauseKind::kRssBudget,
           .exit_code = 137,
           .rank = IdOf(rank),
           .facts = {BudgetCrossed{.climbed_steeply = climbed_steeply}}}};
}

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
    ranks[rank] = {.id = IdOf(rank), .latest = SampleOf(age, sizes[rank]), .read_at = kStart};
  return ranks;
}

}  // namespace rankrun
