#include "supervisor/monitors/save_monitor.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/files.h"
#include "base/text.h"
#include "supervisor/policy/saves/names.h"
#include "supervisor/ranks/rank_command.h"
#include "supervisor/report/past_runs.h"

namespace rankrun {

namespace {

constexpr Duration kLookInterval = 40ms;
// A script may take a step to warm up before it loads its checkpoint.
constexpr Duration kTimeToResume = 20s;
// It may be another rank, on any node, that reads the save.
constexpr Duration kWaitForReader = 2s;
constexpr Duration kWaitForOtherGates = 1s;
constexpr Duration kTimeToSignal = 250ms;
constexpr int kMostReads = 4096;

bool IsRunning(pid_t pid, pid_t thread) {
  if (thread != pid) return Exists(fmt::format("/proc/{}/task/{}", pid, thread));
  const std::optional<Process> process = ReadProcess(pid);
  return process && !process->dead();
}

Bytes PositionOf(pid_t pid, int fd) {
  const std::string info = ReadFile(fmt::format("/proc/{}/fdinfo/{}", pid, fd)).value_or("");
  const std::vector<std::string_view> words = Words(info);
  return words.size() > 1 ? ToNumber<Bytes>(words[1]).value_or(0) : 0;
}

}  // namespace

SaveMonitor::SaveMonitor(EventLoop& loop, const JobSpec& spec, const NodePolicy& policy,
                         const AgentServer& agents, Console& console, Handlers handlers)
    : spec_(spec),
      policy_(policy),
      agents_(agents),
      console_(console),
      handlers_(std::move(handlers)),
      gate_(loop, {[this](const auto& change, Duration waited) { return Answer(change, waited); },
                   [this](const FileEvent& event) { Note(event); }}),
      background_(loop),
      look_(loop, [this] { Look(); }) {}

void SaveMonitor::Listen(const std::string& run_folder, std::string past_run) {
  if (spec_.checkpoint_folder.empty()) return;
  past_run_ = std::move(past_run);
  const Status listening = run_folder.empty() ? Fail("the journal's library cannot be used")
                                              : gate_.Listen(SavesSocketOf(run_folder));
  is_on_ = static_cast<bool>(listening);
  if (!is_on_) console_.Say(DescribeUnwatchedSaves(listening.error().message));
}

void SaveMonitor::BeginAttempt() {
  if (spec_.checkpoint_folder.empty()) return;
  gate_.Poll();
  tracker_.BeginAttempt();
  attempt_ = {};
  attempt_.follows_saves = of_job_.count > 0;
  if (attempt_.follows_saves && !of_job_.has_overwritten) attempt_.to_resume = News();
  is_watching_ = true;
  if (policy_.plan().counters.attempts <= 1) LookForOtherJobs();
}

// Of two that start together, neither may see the other before its first save.
void SaveMonitor::LookForOtherJobs() {
  if (has_named_other_job_ || policy_.placement().node_rank != 0) return;
  background_.Run<std::optional<PastLauncher>>(
      1min,
      [folder = spec_.real_checkpoint_folder, own = past_run_] {
        return FindOtherJobSavingIn(folder, own);
      },
      [this](const auto& found) {
        if (found && *found && !std::exchange(has_named_other_job_, true))
          console_.Say(DescribeOtherJob(spec_.checkpoint_folder, (*found)->header));
      });
}

bool SaveMonitor::HasSignalArrived() const {
  return attempt_.signalled_at && Clock::now() - *attempt_.signalled_at > kTimeToSignal;
}

int SaveMonitor::SavesBegun() const {
  return tracker_.saves().count - attempt_.counted + (tracker_.Saving().empty() ? 0 : 1);
}

bool SaveMonitor::HoldsStop() const {
  const bool has_had_its_turn = attempt_.stopping_since && tracker_.is_idle() &&
                                tracker_.finished() > attempt_.finished_at_stop;
  return gate_.is_changing() ||
         (attempt_.forbidden.empty() && !has_had_its_turn && tracker_.HoldsStop(Clock::now()));
}

SaveGate::Answer SaveMonitor::Answer(const FileEvent& change, Duration waited) {
  using enum SaveGate::Answer;
  if (!is_watching_ || IsLog(change.path)) return kGoOn;
  LookSoon(kLookInterval);
  const bool has_resumed = policy_.plan().save_progress.resumption != Resumption::kNone;
  if (change.kind == FileEvent::Kind::kRead) {
    const bool is_settled = has_resumed || !attempt_.follows_saves;
    return is_settled && (tracker_.has_stepped() || ++attempt_.reads > kMostReads) ? kEnoughReads
                                                                                   : kGoOn;
  }
  if (attempt_.follows_saves && !has_resumed && tracker_.Forbids(change, !attempt_.to_resume)) {
    if (waited < kWaitForReader) return kWait;
    if (attempt_.forbidden.empty()) attempt_.forbidden = change.path;
    return HasSignalArrived() ? kRefuse : kHold;
  }
  // While a stop is under way, a save may go on, and one may begin in answer to the signal.
  const Attempt& attempt = *policy_.attempt();
  if (!attempt.is_stopping() || HasSignalArrived()) return kGoOn;
  const bool is_part = (HoldsStop() && !tracker_.BeginsAnother(change)) ||
                       (attempt_.of_job.holds_stop && SavesBegun() < attempt_.of_job.begun);
  return attempt.is_stop_held() && is_part ? kGoOn : kHold;
}

void SaveMonitor::Note(const FileEvent& event) {
  if (!is_watching_ || policy_.is_preflight()) return;
  const bool was_idle = tracker_.StepsTaken() == 0;
  tracker_.Add(event, Clock::now());
  if (event.kind == FileEvent::Kind::kRead)
    attempt_.was_torn_read |= std::ranges::count(of_job_.torn, event.path) > 0;
  if (event.kind != FileEvent::Kind::kStep) return LookSoon(kLookInterval);
  if (!attempt_.steps_began_at) attempt_.steps_began_at = Clock::now();
  if (was_idle && tracker_.StepsTaken() > 0) LookSoon(0s);
  if (attempt_.to_resume && !attempt_.has_said_not_further && !gets_further()) LookSoon(1s);
}

void SaveMonitor::LookSoon(Duration delay) {
  const Instant at = Clock::now() + delay;
  if (!look_at_ || at < *look_at_) look_.SetAt(*(look_at_ = at));
}

void SaveMonitor::Look() {
  look_at_.reset();
  if (!is_watching_) return;
  gate_.Poll();
  const bool uses_torch = std::ranges::any_of(
      agents_.startups(), [](const auto& slot) { return slot.second.uses_torch; });
  const bool has_failed = policy_.state().failure || policy_.plan().findings.failure;
  tracker_.Look({IsRunning, PositionOf, uses_torch, has_failed}, Clock::now());
  if (tracker_.StepsTaken() > 0) attempt_.confirmed_parts = attempt_.of_job.parts;
  if (!tracker_.is_idle() || gate_.has_questions() || attempt_.stopping_since)
    LookSoon(HoldsStop() || attempt_.stopping_since ? kLookInterval : 10 * kLookInterval);
  if (!attempt_.forbidden.empty() && !std::exchange(attempt_.has_said_forbidden, true)) {
    const Cause cause = DescribeOverwrite(*News(), attempt_.forbidden);
    if (policy_.attempt()->is_stopping()) console_.Say("the job " + cause.what);
    handlers_.event(event::Forbidden{cause});
  }
  SayIfNotFurther();
  Tell();
}

void SaveMonitor::Tell() {
  const Instant now = Clock::now();
  const bool is_stopping = attempt_.stopping_since.has_value();
  const SaveProgress& of_job = attempt_.of_job;
  event::SavesChanged state{tracker_.saves(),
                            {.saving = tracker_.Saving(),
                             .holds_stop = is_stopping && is_watching_ && HoldsStop(),
                             .begun = is_stopping ? SavesBegun() : 0,
                             .is_gate_closed = is_stopping,
                             .parts = attempt_.confirmed_parts,
                             .resumption = tracker_.ledger().resumption()}};
  if (!is_watching_ && tracker_.ledger().has_lost_job_last())
    state.progress.lost_save = of_job_.count;
  // One name will do for a whole save, and spares the other nodes the news of each file.
  if (!state.progress.saving.empty() && !attempt_.told.progress.saving.empty())
    state.progress.saving = attempt_.told.progress.saving;
  state.waits_for_save = state.progress.holds_stop || (is_stopping && of_job.holds_stop);
  state.may_stop = is_stopping && !state.waits_for_save &&
                   (of_job.is_gate_closed || now - *attempt_.stopping_since > kWaitForOtherGates);
  state.progress.is_replacing =
      state.progress.holds_stop && tracker_.IsReplacing(spec_.rules.shutdown_timeout, now);
  state.is_replacing = state.progress.is_replacing || of_job.is_replacing;
  if (state != attempt_.told) handlers_.event(attempt_.told = state);
}

bool SaveMonitor::gets_further() const {
  const Resumption resumption =
      std::max(policy_.plan().save_progress.resumption, tracker_.ledger().resumption());
  return !attempt_.to_resume ||
         (resumption != Resumption::kNone && resumption != Resumption::kBehind);
}

void SaveMonitor::SayIfNotFurther() {
  const bool is_due =
      attempt_.has_saved ||
      (attempt_.steps_began_at && Clock::now() - *attempt_.steps_began_at > kTimeToResume);
  if (!is_due || gets_further() || attempt_.has_said_forbidden ||
      std::exchange(attempt_.has_said_not_further, true) || policy_.placement().node_rank != 0)
    return;
  console_.Say(DescribeNotFurther(*attempt_.to_resume, attempt_.of_job.resumption,
                                  spec_.memory.recycle_share > 0));
}

void SaveMonitor::EndAttempt() {
  if (!is_watching_) return;
  gate_.Poll();
  is_watching_ = false;
  tracker_.EndAttempt(policy_.attempt()->succeeded(), Clock::now());
  Tell();
}

void SaveMonitor::FollowPlan() {
  const Plan& plan = policy_.plan();
  if (is_watching_) {
    const Attempt& attempt = *policy_.attempt();
    const bool was_stopping = attempt_.stopping_since.has_value();
    if (attempt.is_stopping() && !was_stopping) {
      attempt_.stopping_since = Clock::now();
      attempt_.finished_at_stop = tracker_.finished();
    }
    if (attempt.is_stopping() && !attempt.is_stop_held() && !attempt_.signalled_at)
      attempt_.signalled_at = Clock::now();
    if (plan.save_progress.parts != attempt_.of_job.parts && policy_.placement().nodes > 1)
      tracker_.CountStepsAnew();
    if (std::exchange(attempt_.of_job, plan.save_progress) != plan.save_progress ||
        attempt.is_stopping() != was_stopping)
      LookSoon(0s);
  }
  if (plan.saves.count < of_job_.count) return;  // the plan is being made anew
  const bool is_first = of_job_.count == 0;
  if (std::exchange(of_job_, plan.saves).count == plan.saves.count) return;
  saved_at_ = Clock::now() - of_job_.known_after;
  attempt_.has_saved = true;
  attempt_.counted = tracker_.saves().count;
  attempt_.was_torn_read = false;
  tracker_.ledger().NoteJobSave(of_job_.main_file);
  if (is_first && is_watching_) LookForOtherJobs();
  handlers_.job_has_saved();
}

std::optional<SaveNews> SaveMonitor::News() const {
  if (!is_on_) return std::nullopt;
  SaveNews news{spec_.checkpoint_folder, of_job_};
  if (saved_at_) news.age = Clock::now() - *saved_at_;
  // The coordinator may be gone.
  const Saves& own = attempt_.told.saves;
  if (!own.torn.empty() && news.saves.torn.empty())
    std::tie(news.saves.torn, news.saves.is_short) = std::tie(own.torn, own.is_short);
  news.saves.has_overwritten |= own.has_overwritten;
  news.was_torn_read = attempt_.was_torn_read && own.torn.empty();
  return news;
}

}  // namespace rankrun
