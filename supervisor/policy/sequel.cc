#include "supervisor/policy/sequel.h"

#include <algorithm>

#include "base/exit_codes.h"
#include "signals/names.h"

namespace rankrun {
namespace {

Duration NextBackoff(const Rules& rules, Ledger& ledger, Duration lasted) {
  ledger.quick_failures = lasted < kQuickFailure ? ledger.quick_failures + 1 : 0;
  if (ledger.quick_failures < 2) return 0s;
  return std::min<Duration>(kFirstBackoff * (1 << std::min(ledger.quick_failures - 2, 16)),
                            rules.max_backoff);
}

void AddXids(const Aftermath& aftermath, Cause& cause) {
  for (size_t at = 0; at < std::min<size_t>(aftermath.xids.size(), 8); ++at) {
    cause.details.push_back({"gpu", aftermath.xids[at]});
  }
}

}  // namespace

Verdict VerdictOn(Cause cause) { return {cause.exit_code, std::move(cause)}; }

bool WouldRetry(const Rules& rules, const Ledger& ledger, const Cause& cause) {
  return ledger.restarts < rules.max_restarts && !cause.retry_is_futile &&
         !rules.no_retry_codes.contains(cause.exit_code);
}

bool FailureOutranks(const Rules& rules, const Ledger& ledger, const std::optional<Cause>& failure,
                     const Interruption& interruption) {
  return failure && !WouldRetry(rules, ledger, *failure) &&
         failure->exit_code != interruption.cause.exit_code &&
         interruption.into_attempt - failure->after.value_or(0s) > kSameStop;
}

Sequel AfterFailure(const Rules& rules, Ledger& ledger, Cause cause, const Aftermath& aftermath) {
  AddXids(aftermath, cause);
  const bool would_retry = WouldRetry(rules, ledger, cause);
  if (would_retry && aftermath.obstacle.empty()) {
    const Duration delay = NextBackoff(rules, ledger, aftermath.lasted);
    std::string note = fmt::format("{} of {}", ++ledger.restarts, rules.max_restarts);
    if (delay > 0s) {
      note += fmt::format(", in {} as attempts are failing quickly", FormatDuration(delay));
    }
    return {Interlude{ledger.rounds, Interlude::Kind::kRestart, std::move(cause), note}, delay};
  }
  if (would_retry) {
    cause.details.push_back({"restart", "not tried, because " + aftermath.obstacle});
  } else if (ledger.restarts < rules.max_restarts && !cause.retry_is_futile) {
    cause.details.push_back(
        {"restart", fmt::format("not tried, because {} is in --no-retry-codes", cause.exit_code)});
  } else if (ledger.restarts > 0 && ledger.restarts == rules.max_restarts) {
    cause.details.push_back(
        {"restart", fmt::format("none left of {} (--max-restarts)", ledger.restarts)});
  }
  return {VerdictOn(std::move(cause))};
}

Sequel AfterPreflight(const Ledger& ledger, std::optional<Cause> failure,
                      const Aftermath& aftermath) {
  if (!failure) {
    if (aftermath.obstacle.empty())
      return {Interlude{ledger.rounds, Interlude::Kind::kPreflightPassed}};
    return {Verdict{kExitLauncherFailed, {}, "after the preflight, " + aftermath.obstacle}};
  }
  AddXids(aftermath, *failure);
  failure->what = "failed the preflight: it " + failure->what;
  failure->exit_code = kExitLauncherFailed;
  return {VerdictOn(std::move(*failure))};
}

Sequel AfterRecycle(const Rules& rules, Ledger& ledger, const Recycle& recycle,
                    const Aftermath& aftermath) {
  const bool unhandled = aftermath.none_saved;
  const bool early = recycle.cause.after < rules.recycle_min_uptime;
  const bool futile = unhandled || (early && recycle.climbed_steeply);
  ledger.early_recycles = early ? ledger.early_recycles + 1 : 0;
  ledger.futile_recycles = futile ? ledger.futile_recycles + 1 : 0;
  const std::string no_handler =
      fmt::format("no rank handles {}, so none saved", SignalName(rules.checkpoint_signal));

  const bool loops =
      rules.recycle_min_uptime > 0s &&
      (ledger.futile_recycles > kMostFutileRecycles || ledger.early_recycles > kMostEarlyRecycles);
  if (!loops && aftermath.obstacle.empty()) {
    ++ledger.recycles;
    return {Interlude{ledger.rounds, Interlude::Kind::kRecycle, recycle.cause,
                      unhandled ? no_handler + "; restarting all the same" : ""}};
  }
  Cause cause = recycle.cause;
  cause.details.push_back(
      {"recycle",
       !loops      ? "not tried, because " + aftermath.obstacle
       : unhandled ? "given up: " + no_handler + "; add a handler"
                   : "given up: the job is back at --recycle-at straight after each restart; "
                     "raise the budget, or lower --recycle-min-uptime if it does make progress"});
  return {VerdictOn(std::move(cause))};
}

}  // namespace rankrun
