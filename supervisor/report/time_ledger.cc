#include "supervisor/report/time_ledger.h"

#include <fmt/format.h>

#include <algorithm>

namespace rankrun {

void TimeLedger::Add(const Attempt& attempt) {
  const Instant until = std::max(attempt.ended_at - attempt.hung,
                                 attempt.steps_began_at.value_or(attempt.started_at));
  hung_ += std::max<Duration>(attempt.ended_at - until, 0s);
  const auto add = [&](Instant from, Sums& sums) {
    const Instant kept_until = attempt.is_redone && sees_saves_
                                   ? std::clamp(attempt.saved_at.value_or(from), from, until)
                                   : until;
    sums.kept += kept_until - from;
    sums.redone += until - kept_until;
  };
  add(attempt.started_at, by_attempts_);
  if (attempt.steps_began_at) add(*attempt.steps_began_at, by_steps_);
  has_steps_ |= attempt.steps_began_at.has_value();
}

TimeUse TimeLedger::Until(Instant now) const {
  const auto [kept, redone] = has_steps_ ? by_steps_ : by_attempts_;
  return {kept,     std::max<Duration>(now - began_at_ - kept - redone - hung_ - waiting_, 0s),
          hung_,    sees_saves_ ? std::optional(redone) : std::nullopt,
          waiting_, has_steps_};
}

std::string Describe(const TimeUse& use) {
  std::string text =
      fmt::format("{} {}, {} starting and stopping", FormatDuration(use.training),
                  use.has_steps ? "training" : "running", FormatDuration(use.starting));
  for (const auto& [time, what] :
       {std::pair(use.hung, "hung"),
        {use.redone.value_or(0s),
         use.has_steps ? "on steps that were lost and done again" : "in attempts that were lost"},
        {use.waiting, "waiting to restart"}}) {
    if (time > 0s) text += fmt::format(", {} {}", FormatDuration(time), what);
  }
  return text;
}

}  // namespace rankrun
