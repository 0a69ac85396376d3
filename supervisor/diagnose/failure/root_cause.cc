#include "supervisor/diagnose/failure/root_cause.h"

#include <csignal>

#include "base/exit_codes.h"
#include "supervisor/diagnose/failure/explain.h"
#include "supervisor/diagnose/failure/fellows.h"
#include "supervisor/model/traceback.h"

namespace rankrun {

namespace {

bool EndedByUs(const RankHistory& rank) {
  const event::RankExited& end = *rank.end;
  if (!rank.first_signalled_at || end.at <= *rank.first_signalled_at) return false;
  // A large process takes seconds to die, so a SIGKILL that we did not send is older than ours.
  return end.status.signal != SIGKILL || rank.signals_sent.contains(SIGKILL);
}

std::optional<Instant> FailedAt(const RankHistory& rank) {
  if (!rank.end || rank.end->status.ok()) return std::nullopt;
  const FailureFacts& facts = rank.end->facts;
  const Instant failed_at = std::min(facts.raised_at.value_or(Instant::max()), rank.end->at);
  if (!EndedByUs(rank)) return failed_at;
  // It was on its way out when we stopped it. If it then left by itself, its status says so too.
  const bool was_leaving = facts.raised_at && failed_at < rank.first_signalled_at &&
                           (facts.was_doomed || rank.end->status.code == facts.exit_code);
  return was_leaving ? std::optional(failed_at) : std::nullopt;
}

}  // namespace

std::optional<Cause> FindRootCause(const std::vector<RankHistory>& ranks, Instant started_at) {
  const RankHistory* first = nullptr;
  std::tuple<bool, bool, Instant> first_order;
  for (const RankHistory& rank : ranks) {
    if (const auto& failure = rank.start_failure) {
      return Cause{.exit_code = failure->exit_code,
                   .rank = rank.id,
                   .facts = {NotStarted{failure->reason}},
                   .retry_is_futile = failure->exit_code != kExitLauncherFailed};
    }
    const std::optional<Instant> failed_at =
        rank.kill_cause ? rank.first_signalled_at : FailedAt(rank);
    if (!failed_at) continue;
    const std::tuple order(
        rank.kill_cause ? rank.kill_cause->blames_peer : BlamesPeer(rank.end->facts),
        !rank.kill_cause && rank.end->facts.may_be_caught, *failed_at);
    if (first == nullptr || order < first_order) {
      first = &rank;
      first_order = order;
    }
  }
  if (first == nullptr) return std::nullopt;
  if (first->kill_cause) return first->kill_cause;
  FailureFacts facts = first->end->facts;
  facts.was_ended_by_rankrun = first->end->status.signal != 0 && EndedByUs(*first);
  if (!facts.fellows) {
    std::vector<const FailureFacts*> failures;
    for (const RankHistory& rank : ranks) {
      if (rank.end && !rank.end->status.ok()) failures.push_back(&rank.end->facts);
    }
    facts.fellows = FellowsOf(facts, failures);
  }
  Cause cause = Explain(facts);
  cause.after = std::max(std::get<Instant>(first_order) - started_at, Duration::zero());
  return cause;
}

Cause WithOwnError(const Cause& stuck, const std::vector<RankHistory>& ranks, Instant started_at) {
  const auto* exit = stuck.Find<StuckExit>();
  const auto has_raised = [](const RankHistory& rank) {
    return rank.end && rank.end->facts.has_exception() &&
           rank.end->facts.raised_at < rank.first_signalled_at;
  };
  if ((exit == nullptr && stuck.kind != CauseKind::kHang) ||
      std::ranges::none_of(ranks, has_raised))
    return stuck;
  std::optional<Cause> own = FindRootCause(ranks, started_at);
  if (!own || own->blames_peer ||
      (exit != nullptr && own->rank.value_or(RankId()).rank != stuck.rank->rank))
    return stuck;
  own->exit_code = stuck.exit_code;
  if (exit != nullptr) own->facts.emplace_back(*exit);
  return *own;
}

std::optional<Cause> FindFirstFinished(const std::vector<RankHistory>& ranks, Instant started_at) {
  std::optional<Cause> first;
  for (const RankHistory& rank : ranks) {
    const std::optional<FinishedRank> finished = rank.end ? rank.end->facts.finished : std::nullopt;
    if (finished && (!finished->id.is_tree() || !EndedByUs(rank)) &&
        (!first || finished->left_at - started_at < first->after))
      first = {.rank = finished->id,
               .after = finished->left_at - started_at,
               .traceback = finished->error};
  }
  return first;
}

Cause BlameEarlyExit(const Cause& failure, const Cause& finished) {
  const auto* error = failure.Find<Recognised>();
  const auto* ending = failure.Find<Ending>();
  // Its sockets may close before anything else shows that it is leaving.
  if (error == nullptr || error->name != "lost_peer" || error->is_explained_by_facts ||
      ending == nullptr || finished.after > failure.after.value_or(0s) + 1s)
    return failure;
  Cause cause = finished;
  cause.exit_code = failure.exit_code;
  cause.facts = {EarlyExit{failure.rank.value_or(RankId()).rank, PlaceIn(failure.traceback),
                           *ending, std::exchange(cause.traceback, {})}};
  return cause;
}

}  // namespace rankrun
