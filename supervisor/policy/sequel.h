#pragma once

// Whether an attempt that failed or was recycled is followed by another. Pure.

#include <string>
#include <variant>

#include "supervisor/policy/plan.h"
#include "supervisor/policy/rules.h"

namespace rankrun {

// A scheduler signals ranks and launchers one after another, so a rank may die of the stop first.
inline constexpr Duration kSameStop = 250ms;
// An attempt shorter than this failed quickly, and a run of those is slowed down.
inline constexpr Duration kQuickFailure = 10s;
inline constexpr Duration kFirstBackoff = 250ms;
// How many recycles in a row may come within --recycle-min-uptime: a few if they look futile,
// since the memory came at one go or no rank took the signal, and otherwise more.
inline constexpr int kMostFutileRecycles = 3;
inline constexpr int kMostEarlyRecycles = 10;

struct Sequel {
  std::variant<Verdict, Interlude> next;
  Duration delay{};
};

// What all nodes together have reported of an attempt's end.
struct Aftermath {
  Duration lasted{};
  bool succeeded = true;
  bool none_saved = true;
  std::string obstacle;
  std::vector<std::string> xids;
};

bool WouldRetry(const Rules& rules, const Ledger& ledger, const Cause& cause);
Sequel AfterFailure(const Rules& rules, Ledger& ledger, Cause cause, const Aftermath& aftermath);
Sequel AfterRecycle(const Rules& rules, Ledger& ledger, const Recycle& recycle,
                    const Aftermath& aftermath);
Sequel AfterPreflight(const Ledger& ledger, std::optional<Cause> failure,
                      const Aftermath& aftermath);
// A failure that had already ended the job stays its cause.
bool FailureOutranks(const Rules& rules, const Ledger& ledger, const std::optional<Cause>& failure,
                     const Interruption& interruption);
Verdict VerdictOn(Cause cause);

}  // namespace rankrun
