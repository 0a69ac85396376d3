#include "supervisor/diagnose/saves/save_diagnoser.h"

#include "base/exit_codes.h"
#include "supervisor/diagnose/saves/names.h"

namespace rankrun {

namespace {

constexpr Duration kReviewInterval = 40ms;
// A script may take a step to warm up before it loads its checkpoint.
constexpr Duration kTimeToResume = 20s;
// It may be another rank, on any node, that reads the save.
constexpr Duration kWaitForReader = 2s;
constexpr Duration kWaitForOtherGates = 1s;
constexpr Duration kTimeToSignal = 250ms;
constexpr int kMostReads = 4096;

}  // namespace

void SaveDiagnoser::Next(const NodeSnapshot& node, Instant now, Step& step) {
  if (spec_.checkpoint_folder.empty()) return;
  if (const std::optional<SharedWrite> clash = clashes_.Next(node, spec_.checkpoint_folder))
    step.findings.emplace_back(Notice{{.facts = {*clash}}});
  if (node.NewsOf<news::AttemptBegan>()) {
    BeginAttempt(node.attempt.placement, now);
    old_saves_.BeginAttempt(node.plan);
  }
  if (is_watching_) FollowAttempt(node, now);
  FollowJobsSaves(node.plan.saves, now, step);
  old_saves_.Next(node, step);
  if (!is_watching_) return;
  if (node.NewsOf<news::AttemptEnded>()) {
    is_watching_ = false;
    tracker_.EndAttempt(node.attempt.succeeded, now);
    return PublishState(now, step);
  }
  if (const auto* writers = node.NewsOf<Writers>()) Review(*writers, node, now, step);
  if (step.Reached(review_at_, now)) {
    review_at_ = Instant::max();
    step.requests.emplace_back(tracker_.Watched());
  }
}

void SaveDiagnoser::BeginAttempt(const Placement& placement, Instant now) {
  tracker_.BeginAttempt(std::exchange(placement_, placement) != placement);
  attempt_ = {};
  attempt_.follows_saves = of_job_.count > 0;
  if (attempt_.follows_saves && !of_job_.has_overwritten)
    attempt_.to_resume = News(now).PathOf(of_job_.name);
  is_watching_ = true;
}

void SaveDiagnoser::FollowAttempt(const NodeSnapshot& node, Instant now) {
  if (node.attempt.is_stopping && !attempt_.stopping_since) {
    attempt_.stopping_since = now;
    attempt_.finished_at_stop = tracker_.finished();
    ReviewSoon(now);
  }
  if (node.attempt.is_stopping && !node.attempt.is_stop_held && !attempt_.signalled_at)
    attempt_.signalled_at = now;
  const SaveProgress& of_job = node.plan.save_progress;
  if (of_job.parts != attempt_.of_job.parts && node.attempt.placement.nodes > 1)
    tracker_.CountStepsAnew();
  if (std::exchange(attempt_.of_job, of_job) != of_job) ReviewSoon(now);
}

void SaveDiagnoser::FollowJobsSaves(const Saves& saves, Instant now, Step& step) {
  if (saves.count < of_job_.count) return;  // the plan is being made anew
  if (std::exchange(of_job_, saves).count == saves.count) return;
  saved_at_ = now - of_job_.known_after;
  attempt_.has_saved = true;
  attempt_.counted = tracker_.saves().count;
  attempt_.was_torn_read = false;
  tracker_.ledger().NoteJobSave(of_job_.main_file);
  if (is_watching_) old_saves_.Release(tracker_.whole_at());
  step.findings.emplace_back(JobSaved{});
}

int SaveDiagnoser::SavesBegun() const {
  return tracker_.saves().count - attempt_.counted + (tracker_.Saving().empty() ? 0 : 1);
}

bool SaveDiagnoser::HoldsStop(Instant now) const {
  const bool has_had_its_turn = attempt_.stopping_since && tracker_.is_idle() &&
                                tracker_.finished() > attempt_.finished_at_stop;
  return is_changing_ ||
         (attempt_.forbidden.empty() && !has_had_its_turn && tracker_.HoldsStop(now));
}

GateAnswer SaveDiagnoser::Answer(const FileEvent& change, Duration waited, bool is_changing,
                                 const AttemptState& attempt, Instant now) {
  using enum GateAnswer;
  if (!is_watching_ || IsLog(change.path)) return kGoOn;
  is_changing_ = is_changing;
  ReviewSoon(now + kReviewInterval);
  const GateAnswer answer = Permit(change, waited, attempt, now);
  return answer == kGoOn && spec_.rules.is_unattended
             ? old_saves_.Answer(change, tracker_, of_job_.bytes)
             : answer;
}

GateAnswer SaveDiagnoser::Permit(const FileEvent& change, Duration waited,
                                 const AttemptState& attempt, Instant now) {
  using enum GateAnswer;
  const bool has_resumed = attempt_.of_job.resumption != Resumption::kNone;
  if (change.kind == FileEvent::Kind::kRead) {
    const bool is_settled = has_resumed || !attempt_.follows_saves;
    return is_settled && (tracker_.has_stepped() || ++attempt_.reads > kMostReads) ? kEnoughReads
                                                                                   : kGoOn;
  }
  const bool has_signal_arrived =
      attempt_.signalled_at && now - *attempt_.signalled_at > kTimeToSignal;
  if (attempt_.follows_saves && !has_resumed && tracker_.Forbids(change, !attempt_.to_resume)) {
    if (waited < kWaitForReader) return kWait;
    if (attempt_.forbidden.empty()) attempt_.forbidden = change.path;
    return has_signal_arrived ? kRefuse : kHold;
  }
  // While a stop is under way, a save may go on, and one may begin in answer to the signal.
  if (!attempt.is_stopping || has_signal_arrived) return kGoOn;
  const bool is_part = (HoldsStop(now) && !tracker_.BeginsAnother(change)) ||
                       (attempt_.of_job.holds_stop && SavesBegun() < attempt_.of_job.begun);
  return attempt.is_stop_held && is_part ? kGoOn : kHold;
}

void SaveDiagnoser::Note(const FileEvent& event, const AttemptState& attempt, Instant now) {
  if (!is_watching_ || attempt.is_preflight) return;
  const bool was_idle = tracker_.StepsTaken() == 0;
  tracker_.Add(event, now);
  clashes_.Add(event);
  old_saves_.Note(event, now);
  has_saved_here_ |= event.kind == FileEvent::Kind::kOpened && !IsLog(event.path);
  if (event.kind == FileEvent::Kind::kRead && !of_job_.has_kept_old)
    attempt_.was_torn_read |= std::ranges::count(of_job_.torn, event.path) > 0;
  if (event.kind != FileEvent::Kind::kStep) return ReviewSoon(now + kReviewInterval);
  // What it wrote before it first trained were only settings.
  if (!attempt_.steps_began_at && !attempt_.follows_saves && of_job_.unsure.empty())
    has_saved_here_ = false;
  if (!attempt_.steps_began_at) {
    attempt_.steps_began_at = now;
    old_saves_.Release(now);
    ReviewSoon(now);
  }
  if (was_idle && tracker_.StepsTaken() > 0) ReviewSoon(now);
  if (!attempt_.has_found_not_resumed && !GetsFurther()) ReviewSoon(now + 1s);
}

void SaveDiagnoser::Review(const Writers& writers, const NodeSnapshot& node, Instant now,
                           Step& step) {
  is_changing_ = writers.is_changing;
  tracker_.Review(writers, node.uses_torch(), node.attempt.has_failed, now);
  if (tracker_.StepsTaken() > 0) attempt_.confirmed_parts = attempt_.of_job.parts;
  if (!tracker_.is_idle() || writers.has_questions || attempt_.stopping_since)
    ReviewSoon(now + kReviewInterval * (HoldsStop(now) || attempt_.stopping_since ? 1 : 10));
  if (!attempt_.forbidden.empty() && !std::exchange(attempt_.has_forbidden, true)) {
    const Overwrite overwrite{News(now).PathOf(attempt_.forbidden)};
    const Cause cause{.kind = CauseKind::kNotResumed,
                      .exit_code = kExitLauncherFailed,
                      .facts = {overwrite},
                      .retry_is_futile = true};
    step.findings.push_back(node.attempt.is_stopping
                                ? Finding(overwrite)
                                : event::Trouble{event::Trouble::Remedy::kForbid, cause});
  }
  const bool has_had_time = attempt_.has_saved || (attempt_.steps_began_at &&
                                                   now - *attempt_.steps_began_at > kTimeToResume);
  if (has_had_time && attempt_.to_resume && !GetsFurther() && !attempt_.has_forbidden &&
      !std::exchange(attempt_.has_found_not_resumed, true) && node.attempt.placement.node_rank == 0)
    step.findings.emplace_back(
        NotResumed{*attempt_.to_resume, attempt_.of_job.resumption, spec_.memory.recycles()});
  PublishState(now, step);
}

void SaveDiagnoser::PublishState(Instant now, Step& step) {
  const bool is_stopping = attempt_.stopping_since.has_value();
  const SaveProgress& of_job = attempt_.of_job;
  event::SavesChanged state{tracker_.saves(),
                            {.saving = tracker_.Saving(),
                             .holds_stop = is_stopping && is_watching_ && HoldsStop(now),
                             .begun = is_stopping ? SavesBegun() : 0,
                             .is_gate_closed = is_stopping,
                             .parts = attempt_.confirmed_parts,
                             .resumption = tracker_.ledger().resumption()}};
  state.saves.has_kept_old = old_saves_.has_kept_all();
  if (!is_watching_ && tracker_.ledger().has_lost_job_last())
    state.progress.lost_save = of_job_.count;
  // One name will do for a whole save, and spares the other nodes the news of each file.
  if (!state.progress.saving.empty() && !attempt_.published.progress.saving.empty())
    state.progress.saving = attempt_.published.progress.saving;
  state.waits_for_save = state.progress.holds_stop || (is_stopping && of_job.holds_stop);
  state.may_stop = is_stopping && !state.waits_for_save &&
                   (of_job.is_gate_closed || now - *attempt_.stopping_since > kWaitForOtherGates);
  state.progress.is_replacing =
      state.progress.holds_stop && tracker_.IsReplacing(spec_.rules.shutdown_timeout, now);
  state.is_replacing = state.progress.is_replacing || of_job.is_replacing;
  if (state != attempt_.published) step.findings.emplace_back(attempt_.published = state);
}

bool SaveDiagnoser::GetsFurther() const {
  const Resumption resumption =
      std::max(attempt_.of_job.resumption, tracker_.ledger().resumption());
  return !attempt_.to_resume ||
         (resumption != Resumption::kNone && resumption != Resumption::kBehind);
}

SaveNews SaveDiagnoser::News(Instant now) const {
  SaveNews news{spec_.checkpoint_folder, of_job_};
  if (saved_at_) news.age = now - *saved_at_;
  // The coordinator may be gone.
  const Saves& own = attempt_.published.saves;
  if (!own.torn.empty() && news.saves.torn.empty())
    std::tie(news.saves.torn, news.saves.is_short) = std::tie(own.torn, own.is_short);
  news.saves.has_overwritten |= own.has_overwritten;
  news.saves.has_kept_old |= own.has_kept_old;
  news.was_torn_read = attempt_.was_torn_read && own.torn.empty();
  news.has_saved_here = has_saved_here_;
  news.clash = clashes_.found();
  return news;
}

}  // namespace rankrun
