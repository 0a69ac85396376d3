#include "supervisor/policy/next_step.h"

#include <algorithm>

#include "base/exit_codes.h"
#include "signals/names.h"
#include "supervisor/diagnose/failure/fellows.h"
#include "supervisor/diagnose/failure/gpu_scene.h"

namespace rankrun {
namespace {

Duration NextBackoff(const Rules& rules, Counters& counters, Duration lasted) {
  counters.quick_failures = lasted < kQuickFailure ? counters.quick_failures + 1 : 0;
  if (counters.quick_failures < 2) return 0s;
  return std::min<Duration>(kFirstBackoff * (1 << std::min(counters.quick_failures - 2, 16)),
                            rules.max_backoff);
}

}  // namespace

Verdict VerdictOn(Cause cause) { return {cause.exit_code, std::move(cause)}; }

bool WouldRetry(const Rules& rules, const Counters& counters, const Cause& cause) {
  return counters.restarts < rules.max_restarts && !cause.retry_is_futile &&
         !rules.no_retry_codes.contains(cause.exit_code);
}

bool FailureOutranks(const Rules& rules, const Counters& counters,
                     const std::optional<Cause>& failure, const Interruption& interruption) {
  const Ending* ending = failure ? failure->Find<Ending>() : nullptr;
  if (ending != nullptr && ending->may_be_caught) return false;
  return failure && !WouldRetry(rules, counters, *failure) &&
         failure->exit_code != interruption.cause.exit_code &&
         interruption.into_attempt - failure->after.value_or(0s) > kSameStop;
}

NextStep AfterFailure(const Rules& rules, Counters& counters, Cause cause,
                      const AttemptSummary& summary) {
  for (const Cause& elsewhere : summary.failures) AddFellows(elsewhere, cause);
  AddXids(summary.xids, cause);
  const bool would_retry = WouldRetry(rules, counters, cause);
  if (would_retry && summary.obstacle.empty()) {
    const Duration delay = NextBackoff(rules, counters, summary.lasted);
    std::string note = fmt::format("{} of {}", ++counters.restarts, rules.max_restarts);
    if (delay > 0s) {
      note += fmt::format(", in {} as attempts are failing quickly", FormatDuration(delay));
    }
    return {Restart{counters.rounds, Restart::Kind::kRestart, std::move(cause), note}, delay};
  }
  if (would_retry) {
    cause.facts.emplace_back(Detail{"restart", "not tried, because " + summary.obstacle});
  } else if (counters.restarts < rules.max_restarts && !cause.retry_is_futile) {
    cause.facts.emplace_back(Detail{
        "restart", fmt::format("not tried, because {} is in --no-retry-codes", cause.exit_code)});
  } else if (counters.restarts > 0 && counters.restarts == rules.max_restarts &&
             cause.kind != CauseKind::kNotResumed) {
    cause.facts.emplace_back(
        Detail{"restart", fmt::format("none left of {} (--max-restarts)", counters.restarts)});
  }
  return {VerdictOn(std::move(cause))};
}

NextStep AfterWarmDeath(const Counters& counters, Cause cause) {
  return {Restart{counters.rounds, Restart::Kind::kColdRetry, std::move(cause),
                  "cold from now on, as this attempt was warm (--preload auto) and died before it "
                  "trained; that spends no restart"}};
}

NextStep AfterPreflight(const Counters& counters, std::optional<Cause> failure,
                        const AttemptSummary& summary) {
  if (!failure) {
    if (summary.obstacle.empty())
      return {Restart{counters.rounds, Restart::Kind::kPreflightPassed}};
    return {Verdict{kExitLauncherFailed, {}, "after the preflight, " + summary.obstacle}};
  }
  AddXids(summary.xids, *failure);
  failure->facts.emplace_back(FailedPreflight{});
  failure->exit_code = kExitLauncherFailed;
  return {VerdictOn(std::move(*failure))};
}

NextStep AfterRecycle(const Rules& rules, Counters& counters, const Cause& recycle,
                      const AttemptSummary& summary) {
  const bool unhandled = summary.none_saved && recycle.Find<FreshSave>() == nullptr;
  const auto* crossed = recycle.Find<BudgetCrossed>();
  const bool early = recycle.after < rules.recycle_min_uptime;
  const bool futile = unhandled || (early && crossed != nullptr && crossed->climbed_steeply &&
                                    recycle.Find<FreshSave>() == nullptr);
  counters.early_recycles = early ? counters.early_recycles + 1 : 0;
  counters.futile_recycles = futile ? counters.futile_recycles + 1 : 0;
  const std::string no_handler =
      fmt::format("no rank handles {}, so none saved", SignalName(rules.checkpoint_signal));

  const bool loops =
      rules.recycle_min_uptime > 0s && (counters.futile_recycles > kMostFutileRecycles ||
                                        counters.early_recycles > kMostEarlyRecycles);
  if (!loops && summary.obstacle.empty()) {
    ++counters.recycles;
    return {Restart{counters.rounds, Restart::Kind::kRecycle, recycle,
                    unhandled ? no_handler + "; restarting all the same" : ""}};
  }
  Cause cause = recycle;
  cause.facts.emplace_back(Detail{
      "recycle", !loops ? "not tried, because " + summary.obstacle
                 : unhandled
                     ? "given up: " + no_handler + "; add a handler"
                     : "given up: the job is back at --recycle-at straight after each restart; "
                       "raise the budget, or lower --recycle-min-uptime if it does make progress"});
  return {VerdictOn(std::move(cause))};
}

}  // namespace rankrun
