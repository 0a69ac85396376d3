#include "supervisor/run_reporter.h"

#include <unistd.h>

#include "base/files.h"
#include "base/text.h"
#include "host/net/net.h"
#include "host/process/process.h"
#include "supervisor/history/past_runs.h"
#include "supervisor/ranks/error_file.h"
#include "supervisor/report/closing_block.h"
#include "supervisor/report/report_json.h"
#include "supervisor/report/stack_format.h"

namespace rankrun {

namespace {

constexpr size_t kAttemptsRemembered = 100;

std::string PastRunFolder(const JobSpec& spec) {
  const Result<std::string> folder = HistoryFolder(spec.environment);
  if (!spec.keeps_history || !folder) return {};
  const std::string job = fmt::format("{} {} {}", spec.rendezvous.job, spec.rendezvous.port,
                                      Lookup(spec.environment, "SLURM_JOB_ID").value_or(""));
  return NewHistoryEntry(*folder, spec.is_alone() ? "" : job, spec.id);
}

Json JsonOf(const std::optional<Cause>& cause) {
  return cause ? CauseJson(AccountOf(*cause)) : Json();
}

}  // namespace

RunReporter::RunReporter(EventLoop& loop, const JobSpec& spec, const NodePolicy& policy,
                         const RankLogs& logs, Console& console, Notifier& notifier,
                         std::function<std::optional<SaveNews>()> save_news)
    : spec_(spec),
      policy_(policy),
      logs_(logs),
      console_(console),
      notifier_(notifier),
      past_run_(PastRunFolder(spec)),
      recorder_(logs.KeptRunFolder(), past_run_, spec.environment),
      background_(loop),
      save_news_(std::move(save_news)),
      times_(Clock::now(), !spec.checkpoint_folder.empty()),
      gpus_(Lookup(spec.environment, "CUDA_VISIBLE_DEVICES").value_or("").substr(0, 1000)) {
  recorder_.AddEvent(Json::Object{
      {"event", "run_started"},
      {"version", kHistoryVersion},
      {"run_id", spec.run_id},
      {"host", HostName()},
      {"pid", getpid()},
      {"pid_started", static_cast<int64_t>(ReadProcess(getpid()).value_or(Process()).id.started)},
      {"pid_scope", PidScope()},
      {"checkpoint_dir", spec.real_checkpoint_folder},
      {"command", spec.title.substr(0, kLongestCommand)},
      {"command_line", spec.command_line.substr(0, kLongestCommand)},
      {"folder", spec.folder},
      {"gpus", gpus_}});
}

void RunReporter::Record(const char* name, Json::Object fields) {
  fields.insert(fields.begin(), {{"event", name}, {"attempt", attempt_number_}});
  recorder_.AddEvent(std::move(fields));
}

void RunReporter::AttemptStarted(int number) {
  attempt_number_ = number;
  attempt_started_ = UnixTime();
  is_in_attempt_ = true;
  has_steps_ = stopping_ = false;
  attempt_times_ = {.started_at = Clock::now(), .ended_at = Instant::max()};
  if (const auto since = std::exchange(waits_since_, std::nullopt))
    times_.AddWait(Clock::now() - *since);
  stall_at_stop_.reset();
  PrintEvent("attempt_started");
  if (policy_.placement().node_rank == 0 && !std::exchange(has_pruned_, true))
    recorder_.PrunePastRuns();
  if (policy_.plan().counters.attempts <= 1) WarnOfOtherJobSavingHere();
  WarnIfSaveIsElsewhere();
  if (!policy_.is_preflight())
    Record("attempt_started",
           {{"nodes", policy_.placement().nodes}, {"world_size", policy_.placement().world_size}});
}

void RunReporter::StepsHaveBegun() {
  if (!std::exchange(has_steps_, true)) Record("steps_began", {});
}

void RunReporter::NoteGpus(const std::set<int>& used) {
  const std::string gpus = FormatRanges(used);
  if (!used.empty() && std::exchange(gpus_, gpus) != gpus) Record("gpus_used", {{"gpus", gpus}});
}

void RunReporter::AttemptStopping() {
  if (std::exchange(stopping_, true)) return;
  attempt_times_.ended_at = Clock::now();
  PrintEvent("attempt_stopping");
}

void RunReporter::AttemptEnded(Cleanup cleanup, std::vector<RankPace> paces, const Pace& pace,
                               std::optional<Instant> steps_began_at) {
  is_in_attempt_ = false;
  attempt_times_.steps_began_at = steps_began_at;
  attempt_times_.ended_at = std::min(attempt_times_.ended_at, Clock::now());
  outcome_.paces = std::move(paces);
  outcome_.pace.AddAttempt(pace);
  outcome_.cleanup.Add(cleanup);
  if (recorder_.is_on()) {  // the total, since earlier lines may be trimmed
    const SweepResult& ipc = outcome_.cleanup.ipc;
    const Cleanup total{.processes = outcome_.cleanup.processes,
                        .ipc = {ipc.semaphores, ipc.segments, ipc.folders, ipc.bytes}};
    Record("attempt_ended",
           {{"cleanup", CleanupJson(cleanup)}, {"cleanup_total", CleanupJson(total)}});
  }
  untold_cleanup_ = std::move(cleanup);

  if (policy_.is_preflight()) return;
  const Attempt& attempt = *policy_.attempt();
  std::vector<AttemptRecord>& history = outcome_.history;
  if (history.size() == kAttemptsRemembered) history.erase(history.begin());
  history.push_back({attempt_number_, attempt_started_, Clock::now() - attempt.started_at(),
                     policy_.placement().nodes, policy_.placement().world_size});
  timed_out_ = attempt.timed_out();
  awaits_cause_ = true;
}

// The cause is the whole job's, and so comes later than this node's end of the attempt.
void RunReporter::RecordCause(const std::optional<Cause>& cause, bool recycled, bool reformed,
                              const std::string& action) {
  if (!std::exchange(awaits_cause_, false)) return;
  TimeLedger::Attempt& times = attempt_times_;
  if (cause && cause->rank && cause->after && !recycled)
    times.ended_at = std::min(times.ended_at, times.started_at + *cause->after);
  if (cause) times.hung = TimeHungIn(*cause);
  if (const std::optional<SaveNews> news = save_news_(); news && news->age)
    times.saved_at = Clock::now() - *news->age;
  times.is_redone = !action.empty();
  times_.Add(times);
  AttemptRecord& record = outcome_.history.back();
  record.recycled = recycled;
  record.reformed = reformed;
  record.action = action;
  if (cause) (record.cause = AccountOf(*cause))->traceback = std::string();
}

void RunReporter::NoteRenewal(const LoaderRenewed& renewal) {
  // Later renewals bend the curve that a census is compared with.
  if (++outcome_.loader_renewals == 1 && renewal.grows)
    grows_ = {"grows", Describe(*renewal.grows, Resource::kRam)};
  Record("loader_renewed", {{"rank", renewal.rank}, {"freed_bytes", renewal.freed}});
}

void RunReporter::NoteSave() {
  if (const std::optional<SaveNews> news = save_news_())
    Record("saved", {{"path", news->PathOf(news->saves.name)}});
  // Of two that start together, neither may see the other before its first save.
  if (!std::exchange(has_saved_, true) && policy_.has_ranks_running()) WarnOfOtherJobSavingHere();
}

void RunReporter::WarnOfOtherJobSavingHere() {
  if (spec_.checkpoint_folder.empty() || has_named_other_job_ || policy_.placement().node_rank != 0)
    return;
  background_.Run<std::optional<PastLauncher>>(
      1min,
      [folder = spec_.real_checkpoint_folder, own = past_run_] {
        return FindOtherJobSavingIn(folder, own);
      },
      [this](const auto& found) {
        if (found && *found && !std::exchange(has_named_other_job_, true))
          console_.PrintMessage(DescribeOtherJob(spec_.checkpoint_folder, (*found)->header));
      });
}

// Nodes that each save their own part need no shared disk.
void RunReporter::WarnIfSaveIsElsewhere() {
  const std::optional<SaveNews> news = save_news_();
  if (!news || news->has_saved_here || news->saves.has_overwritten || !missed_save_.empty()) return;
  const std::string& name = news->age ? news->saves.name : news->saves.unsure;
  if (name.empty() || policy_.placement().nodes == 1) return;
  const std::string path = news->PathOf(name);
  background_.Run<bool>(
      1min, [path] { return Exists(path); },
      [this, path](const std::optional<bool>& exists) {
        if (exists == false)
          console_.PrintMessage(missed_save_ = DescribeUnsharedSave(path, HostName()));
      });
}

Account RunReporter::WithSaves(Account cause) const {
  if (const std::optional<SaveNews> news = save_news_()) Word(*news, cause);
  if (!missed_save_.empty()) cause.Add("missing", missed_save_);
  return cause;
}

void RunReporter::PrintNotice(const Cause& cause) {
  const Account account = AccountOf(cause);
  const std::string block = ClosingBlock(Headline(account), account, {});
  console_.PrintMessage(block);
  if (cause.Find<Standstill>() != nullptr) Notify({"stalled", block, account});
  for (const Detail& detail : account.details) {
    if (detail.label == "grows") grows_ = detail;
  }
  Json forecast;
  if (const auto* found = cause.Find<LeakFound>()) {
    const double seconds = ToSeconds(found->leak.time_to_limit);
    forecast = Json::Object{
        {"of_vram", found->use.resource == Resource::kVram},
        {"limit", found->use.usage.total() +
                      static_cast<Bytes>(found->leak.trend.bytes_per_second * seconds)},
        {"seconds", seconds}};
  }
  Record("notice", {{"cause", CauseJson(account)}, {"forecast", forecast}});
}

std::string RunReporter::ShowHungStacks(const std::vector<RankStack>& stacks, Cause& cause) {
  const bool is_command = spec_.rules.is_command && stacks.size() == 1;
  const std::string text = FormatHungStacks(stacks, is_command);
  if (recorder_.keeps_logs()) {
    const std::string path = logs_.attempt_folder() + "/stacks.txt";
    recorder_.AddFile(path, text);
    cause.facts.emplace_back(Detail{"stacks", path});
  }
  std::string message = fmt::format(
      "the job {}; {} here:\n{}", stall_at_stop_ ? "is stopped while it stands still" : "has hung",
      is_command ? "the command is" : "its ranks are", text.substr(0, text.size() - 1));
  console_.PrintMessage(message);
  return message;
}

void RunReporter::NoteStop(StoppedInStandstill stop) {
  ShowHungStacks(stop.stacks, stall_at_stop_.emplace(std::move(stop.cause)));
}

void RunReporter::NoteEnd(const StandstillEnded& standstill) {
  console_.PrintMessage("the ranks' wait has ended after " + FormatDuration(standstill.lasted));
  Record("stall_ended", {{"seconds", ToSeconds(standstill.lasted)}});
}

void RunReporter::Announce(const Restart& restart) {
  using Kind = Restart::Kind;
  if (restart.kind == Kind::kPreflightPassed) return;
  const char* next = restart.kind == Kind::kReform    ? "re-form"
                     : restart.kind == Kind::kRecycle ? "recycle"
                                                      : "restart";
  Record("interlude", {{"cause", JsonOf(restart.cause)}, {"next", next}, {"note", restart.note}});
  const std::string action(Trim(fmt::format("{} {}", next, restart.note)));
  RecordCause(restart.cause, restart.kind == Kind::kRecycle, restart.kind == Kind::kReform, action);
  const Plan& plan = policy_.plan();
  if (restart.blockage ||
      (plan.phase == Plan::Phase::kGathering && plan.expected_nodes == kMostNodes))
    waits_since_ = Clock::now();
  Notification news{"restarted",
                    (restart.kind == Kind::kOrdered ? "the job restarts " : "") + restart.note};
  if (restart.cause) news.cause = AccountOf(*restart.cause);
  if (restart.kind != Kind::kRecycle && restart.cause) {
    Account cause = *news.cause;
    cause.Add(next, restart.note);
    console_.PrintMessage(news.block = Explanation(WithSaves(
                              repeats_.ForRestart(std::move(cause), attempt_number_, action))));
  } else if (!restart.note.empty()) {
    console_.PrintMessage(news.block);
  }
  if (restart.kind == Kind::kRecycle && news.cause)
    news.block = ClosingBlock(Headline(*news.cause), *news.cause, {});
  Notify(std::move(news));
}

void RunReporter::Notify(Notification news) {
  if (!policy_.speaks_for_job()) return;
  news.attempt = attempt_number_;
  if (const std::optional<SaveNews> saves = save_news_(); saves && saves->age)
    news.last_save = saves->PathOf(saves->saves.name);
  notifier_.Send(news);
}

void RunReporter::Rejoining(const Cause& cause) {
  RecordCause(cause, false, true, "re-form");
  Account account = AccountOf(cause);
  account.Add("re-form", "no rank runs here now; this node tries to join again");
  console_.PrintMessage(Explanation(std::move(account)));
}

std::function<std::vector<std::string>()> RunReporter::JobEnded() {
  const Findings& findings = policy_.plan().findings;
  const Verdict& verdict = policy_.verdict();
  outcome_.exit_code = verdict.exit_code;
  outcome_.error = verdict.error;
  const bool recycled = !findings.failure && findings.recycle;
  const bool lost_node = verdict.cause && verdict.cause->kind == CauseKind::kNodeLost;
  RecordCause(lost_node  ? verdict.cause
              : recycled ? findings.recycle
                         : findings.failure,
              recycled, false, "");
  if (waits_since_) times_.AddWait(Clock::now() - *waits_since_);
  if (policy_.attempt()) outcome_.time = times_.Until(Clock::now());
  if (verdict.cause) outcome_.cause = WithSaves(AccountOf(*verdict.cause));
  if (stall_at_stop_ && outcome_.cause && outcome_.cause->kind == CauseKind::kInterrupted) {
    const Account stall = AccountOf(*stall_at_stop_);
    std::ranges::copy(stall.details, std::back_inserter(outcome_.cause->details));
    outcome_.cause->traceback = stall.traceback;
  }
  outcome_.saves = save_news_();
  outcome_.first_failure = repeats_.first();
  outcome_.run_id = spec_.run_id;
  outcome_.counters = policy_.plan().counters;
  if (policy_.attempt()) {
    outcome_.placement = policy_.placement();
    outcome_.ranks = policy_.attempt()->ranks();
  }
  PrintEvent("job_ended");
  if (recorder_.is_on()) Record("job_ended", {{"report", MakeReport(outcome_)}});
  const std::string ending = Ending();
  if (!ending.empty()) console_.PrintMessage(ending);
  const bool is_stopped = outcome_.cause && outcome_.cause->kind == CauseKind::kInterrupted;
  Notify({verdict.exit_code == 0 ? "finished"
          : is_stopped           ? "stopped"
                                 : "failed",
          ending.empty() ? "the job finished" : ending, outcome_.cause, verdict.exit_code});
  recorder_.AddEnding(Json::Object{{"version", kEndingVersion},
                                   {"time", UnixTime()},
                                   {"exit_code", verdict.exit_code},
                                   {"text", ending},
                                   {"time_use", TimeJson(outcome_.time)},
                                   {"pace", Encode(FiguresOf(outcome_.pace))},
                                   {"gpus", gpus_}});
  if (!policy_.attempt()) recorder_.PrunePastRuns();
  return ReportWriter();
}

std::string RunReporter::Ending() {
  if (!outcome_.error.empty()) return outcome_.error;
  Account finish = outcome_.cause ? *outcome_.cause : WithSaves({});
  if (outcome_.loader_renewals > 0)
    finish.Add("renewed", Counted(outcome_.loader_renewals, "loader worker"));
  const auto add_time = [this](Account account) {
    if (outcome_.time && (spec_.rules.is_unattended || outcome_.counters.attempts > 1))
      account.Add("time", Describe(*outcome_.time));
    return account;
  };
  if (outcome_.cause) return Explanation(add_time(repeats_.ForVerdict(finish)));
  if (outcome_.counters.recycles > 0)
    finish.Add("recycled", Counted(outcome_.counters.recycles, "time"));
  if (grows_ && outcome_.loader_renewals + outcome_.counters.recycles > 0)
    finish.details.push_back(*grows_);
  if (const std::vector<Detail> earlier = repeats_.DescribeEarlier(); !earlier.empty()) {
    finish.Add("restarts", std::to_string(outcome_.counters.restarts));
    std::ranges::copy(earlier, std::back_inserter(finish.details));
  }
  finish = add_time(std::move(finish));
  std::string leftovers = LeftoverNotice(untold_cleanup_, spec_.rules.linger);
  if (finish.details.empty()) return leftovers;
  return ClosingBlock(leftovers.empty() ? "the job finished" : leftovers, finish, {});
}

bool RunReporter::IsOfThisNode(const Account& cause) const {
  return policy_.attempt() && cause.rank && cause.rank->node == policy_.placement().node_rank &&
         cause.rank->slot >= 0 && cause.rank->slot < spec_.ranks;
}

std::string RunReporter::Explanation(Account cause) {
  if (std::exchange(timed_out_, false)) {
    cause.Add("forced", fmt::format("SIGKILL for what still ran after {} (--shutdown-timeout)",
                                    FormatDuration(spec_.rules.shutdown_timeout)));
  }
  const std::string logs = IsOfThisNode(cause) ? logs_.KeptFolder(cause.rank->slot) : "";
  if (!logs.empty()) cause.Add("logs", logs);
  return ClosingBlock(Headline(cause), cause, std::exchange(untold_cleanup_, {}));
}

std::function<std::vector<std::string>()> RunReporter::ReportWriter() const {
  const std::optional<Account>& cause = outcome_.cause;
  const bool blames_rank =
      spec_.has_ranks() && cause && (cause->rank || cause->kind == CauseKind::kExit);
  return
      [path = spec_.report_path, cause,
       report = spec_.report_path ? MakeReport(outcome_).Pretty() : "",
       error_file = blames_rank ? LookupNonEmpty(spec_.environment, "TORCHELASTIC_ERROR_FILE")
                                : std::nullopt,
       ranks_file = blames_rank && IsOfThisNode(*cause) ? logs_.ErrorFile(cause->rank->slot) : ""] {
        std::vector<std::string> failures;
        const auto check = [&](const Status& written) {
          if (!written) failures.push_back(written.error().message);
        };
        if (path) check(WriteFileAtomically(*path, report));
        if (error_file) check(WriteErrorFile(*error_file, *cause, ranks_file));
        return failures;
      };
}

void RunReporter::PrintEvent(const char* name) {
  if (!spec_.logs.prints_events || (policy_.is_preflight() && policy_.has_ranks_running())) return;
  const Json event = Json::Object{{"event", name},
                                  {"time", UnixTime()},
                                  {"run_id", spec_.run_id},
                                  {"attempt", attempt_number_}};
  console_.PrintMessage(event.Compact());
}

}  // namespace rankrun
