#include "supervisor/policy/next_step.h"

#include <algorithm>

#include "base/exit_codes.h"
#include "base/text.h"
#include "signals/names.h"
#include "supervisor/diagnose/failure/fellows.h"
#include "supervisor/diagnose/failure/gpu_scene.h"
#include "supervisor/policy/recovery.h"

namespace rankrun {
namespace {

Duration NextBackoff(const Rules& rules, Counters& counters, Duration lasted) {
  counters.quick_failures = lasted < kQuickFailure ? counters.quick_failures + 1 : 0;
  if (counters.quick_failures < 2) return 0s;
  return std::min<Duration>(kFirstBackoff * (1 << std::min(counters.quick_failures - 2, 16)),
                            rules.max_backoff);
}

NextStep RestartAfter(const Rules& rules, Counters& counters, Cause cause,
                      const AttemptSummary& summary, const Remedy& remedy) {
  Duration delay = NextBackoff(rules, counters, summary.lasted);
  if (const int spent = counters.restarts_spent(); remedy.awaits_outage && spent > 0)
    delay = std::min<Duration>(kFirstWaitForOutage * (1 << std::min(2 * spent - 2, 16)),
                               rules.max_backoff);
  ++counters.restarts;
  std::vector<std::string> note = summary.moves;
  note.insert(note.begin(), fmt::format("{} of {}{}", counters.restarts_spent(), rules.max_restarts,
                                        rules.is_unattended ? " in a row" : ""));
  if (!remedy.change.empty()) note.push_back(remedy.change);
  if (delay > 0s && !remedy.blockage)
    note.push_back(fmt::format(
        "in {} {}", FormatDuration(delay),
        remedy.awaits_outage ? "so that an outage can pass" : "as attempts are failing quickly"));
  return {Restart{counters.rounds, Restart::Kind::kRestart, std::move(cause), Join(note, ", "),
                  remedy.blockage},
          delay};
}

std::string WhyNoRestart(const Rules& rules, const Counters& counters, const Cause& cause) {
  const int spent = counters.restarts_spent();
  if (spent < rules.max_restarts && !cause.retry_is_futile)
    return fmt::format("not tried, because {} is in --no-retry-codes", cause.exit_code);
  if (spent == 0 || spent < rules.max_restarts || cause.kind == CauseKind::kNotResumed) return {};
  return fmt::format("none left of {}{} (--max-restarts)", spent,
                     rules.is_unattended ? " in a row without progress" : "");
}

}  // namespace

Verdict VerdictOn(Cause cause) { return {cause.exit_code, std::move(cause)}; }

bool WouldRetry(const Rules& rules, const Counters& counters, const Cause& cause) {
  return counters.restarts_spent() < rules.max_restarts && !cause.retry_is_futile &&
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
  if (const auto* hang = cause.Find<HangTimeout>(); hang != nullptr && !hang->is_early)
    ++counters.hangs;
  if (!summary.suspicion.empty()) cause.facts.emplace_back(Detail{"node", summary.suspicion});
  const Remedy remedy =
      rules.is_unattended ? RemedyFor(rules, cause, summary, counters.lessons) : Remedy();
  const std::string& hindrance = summary.obstacle.empty() ? remedy.futility : summary.obstacle;
  const bool would_retry = WouldRetry(rules, counters, cause);
  if (would_retry && hindrance.empty())
    return RestartAfter(rules, counters, std::move(cause), summary, remedy);
  const std::string why = would_retry || summary.needs_other_nodes
                              ? "not tried, because " + hindrance
                              : WhyNoRestart(rules, counters, cause);
  if (!why.empty()) cause.facts.emplace_back(Detail{"restart", why});
  Verdict verdict = VerdictOn(std::move(cause));
  verdict.needs_other_nodes = summary.needs_other_nodes;
  return {std::move(verdict)};
}

std::optional<NextStep> AfterWarmDeath(const Rules& rules, Counters& counters, Cause cause,
                                       const AttemptSummary& summary) {
  if (!summary.died_warm || !summary.obstacle.empty() || cause.retry_is_futile ||
      counters.starts_cold)
    return std::nullopt;
  if (rules.is_unattended) {
    Lessons unused = counters.lessons;
    if (!summary.moves.empty() || RemedyFor(rules, cause, summary, unused).blockage)
      return std::nullopt;
    counters.lessons.error = LastingErrorOf(cause);
  }
  counters.starts_cold = true;
  return NextStep{
      Restart{counters.rounds, Restart::Kind::kColdRetry, std::move(cause),
              "cold from now on, as this attempt was warm (--preload auto) and died before it "
              "trained; that spends no restart"}};
}

NextStep AfterOrder(Counters& counters, const AttemptSummary& summary, bool has_blocked_launches) {
  if (!summary.obstacle.empty())
    return {Verdict{
        kExitLauncherFailed, {}, "the job cannot start again, because " + summary.obstacle}};
  // The code may have changed.
  counters.lessons.error.clear();
  counters.lessons.blocks_launches = false;
  return {Restart{counters.rounds,
                  Restart::Kind::kOrdered,
                  {},
                  has_blocked_launches
                      ? "without CUDA_LAUNCH_BLOCKING, as it has got past its fault and saved"
                      : "as rankrun restart has asked; that spends no restart"}};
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
