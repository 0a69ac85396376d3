#include "supervisor/policy/judgement.h"

#include "base/exit_codes.h"
#include "base/text.h"
#include "supervisor/diagnose/failure/root_cause.h"
#include "supervisor/policy/exclusion.h"
#include "supervisor/policy/recovery.h"

namespace rankrun {

namespace {

NextStep AfterChangeOfNodes(const Rules& rules, const Quorum& quorum, const AttemptSummary& summary,
                            Plan& plan, const Roster& roster) {
  const Findings& findings = plan.findings;
  const int nodes = std::min(roster.CountAvailable(), quorum.max);
  const bool may_go_on = nodes >= quorum.min || (quorum.elastic() && quorum.replaceable);
  if (may_go_on && summary.obstacle.empty()) {
    ++plan.counters.reforms;
    std::string note = nodes >= quorum.min
                           ? fmt::format("with {}, which spends no restart", Counted(nodes, "node"))
                           : fmt::format("once there are {} nodes again", quorum.min);
    if (!findings.departure) {
      note = fmt::format("{} has joined; the job starts again {}",
                         findings.newcomer.empty() ? "a node" : Printable(findings.newcomer), note);
    }
    return {Restart{plan.counters.rounds, Restart::Kind::kReform, findings.departure, note}};
  }
  if (!findings.departure) {
    return {Verdict{
        kExitLauncherFailed, {}, "the job cannot start again, because " + summary.obstacle}};
  }
  AttemptSummary limited = summary;
  if (!may_go_on && !quorum.replaceable && limited.obstacle.empty())
    limited.obstacle = "no node can take its place";
  const bool failure_is_cause = findings.failure_came_first && findings.failure;
  return AfterFailure(rules, plan.counters,
                      failure_is_cause ? *findings.failure : *findings.departure, limited);
}

}  // namespace

NextStep JudgeRound(const Rules& rules, const Quorum& quorum, AttemptSummary summary, Plan& plan,
                    Roster& roster) {
  const Findings& findings = plan.findings;
  Counters& counters = plan.counters;
  const bool has_blocked_launches = counters.lessons.blocks_launches;
  if (rules.is_unattended && !plan.is_preflight) {
    const bool has_progressed = NoteProgress(summary, counters);
    if (findings.failure && !findings.interruption)
      ExcludeUnfitNodes(rules, quorum, has_progressed, plan, roster, summary);
  }
  if (findings.interruption) {
    // What a victim lost may be the node that was stopped, or one whose loss is yet to be noticed.
    const bool is_victim = findings.failure && findings.failure->blames_peer && quorum.max > 1;
    return !is_victim && FailureOutranks(rules, counters, findings.failure, *findings.interruption)
               ? AfterFailure(rules, counters, *findings.failure, summary)
               : NextStep{VerdictOn(findings.interruption->cause)};
  }
  if (findings.departure) return AfterChangeOfNodes(rules, quorum, summary, plan, roster);
  if (plan.is_preflight && (findings.failure || summary.succeeded))
    return AfterPreflight(counters, findings.failure, summary);
  if (findings.failure) {
    if (auto cold = AfterWarmDeath(rules, counters, *findings.failure, summary)) return *cold;
    // Only now, when no rank can still turn out to have failed first.
    if (summary.first_finished)
      plan.findings.failure = BlameEarlyExit(*findings.failure, *summary.first_finished);
    return AfterFailure(rules, counters, *findings.failure, summary);
  }
  if (findings.recycle) return AfterRecycle(rules, counters, *findings.recycle, summary);
  if (summary.succeeded) return {Verdict()};
  return findings.is_restart_due ? AfterOrder(counters, summary, has_blocked_launches)
                                 : AfterChangeOfNodes(rules, quorum, summary, plan, roster);
}

}  // namespace rankrun
