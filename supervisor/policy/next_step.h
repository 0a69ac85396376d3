#pragma once

// Whether an attempt that failed or was recycled is followed by another. Pure.

#include <string>
#include <variant>

#include "supervisor/model/plan.h"
#include "supervisor/model/rules.h"

namespace rankrun {

// A scheduler signals ranks and launchers one after another, so a rank may die of the stop first.
inline constexpr Duration kSameStop = 250ms;
// An attempt shorter than this failed quickly, and a run of those is slowed down.
inline constexpr Duration kQuickFailure = 10s;
inline constexpr Duration kFirstBackoff = 250ms;
inline constexpr Duration kFirstWaitForOutage = 3s;
// How many recycles in a row may come within --recycle-min-uptime: a few if they look futile,
// since the memory came at one go or no rank took the signal, and otherwise more.
inline constexpr int kMostFutileRecycles = 3;
inline constexpr int kMostEarlyRecycles = 10;

struct NextStep {
  std::variant<Verdict, Restart> next;
  Duration delay{};
};

// What all nodes together have reported of an attempt's end.
struct AttemptSummary {
  Duration lasted{};
  bool succeeded = true;
  bool none_saved = true;
  bool died_warm = false;
  std::string obstacle;
  std::vector<Xid> xids;
  std::optional<Cause> first_finished;
  std::vector<Cause> failures;  // each node's own
  int64_t steps = 0;
  Duration hung{};
  Saves saves;
  bool has_saved_on_error = false;
  Resumption resumption = Resumption::kNone;
  // Under --unattended.
  std::vector<std::string> moves;  // to other GPUs and nodes
  std::string suspicion;           // of a node that stays
  bool needs_other_nodes = false;
};

bool WouldRetry(const Rules& rules, const Counters& counters, const Cause& cause);
NextStep AfterFailure(const Rules& rules, Counters& counters, Cause cause,
                      const AttemptSummary& summary);
NextStep AfterRecycle(const Rules& rules, Counters& counters, const Cause& recycle,
                      const AttemptSummary& summary);
// Nothing if the failure has another explanation than the warm start.
std::optional<NextStep> AfterWarmDeath(const Rules& rules, Counters& counters, Cause cause,
                                       const AttemptSummary& summary);
NextStep AfterOrder(Counters& counters, const AttemptSummary& summary, bool has_blocked_launches);
NextStep AfterPreflight(const Counters& counters, std::optional<Cause> failure,
                        const AttemptSummary& summary);
// A failure that had already ended the job stays its cause.
bool FailureOutranks(const Rules& rules, const Counters& counters,
                     const std::optional<Cause>& failure, const Interruption& interruption);
Verdict VerdictOn(Cause cause);

}  // namespace rankrun
