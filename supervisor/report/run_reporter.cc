#include "supervisor/report/run_reporter.h"

#include <unistd.h>

#include "base/files.h"
#include "base/text.h"
#include "host/net/net.h"
#include "host/process/process.h"
#include "supervisor/ranks/evidence.h"
#include "supervisor/report/closing_block.h"
#include "supervisor/report/hang_diagnosis.h"
#include "supervisor/report/history_folder.h"
#include "supervisor/report/report_json.h"

namespace rankrun {
namespace {

constexpr size_t kAttemptsRemembered = 100;

}  // namespace

RunReporter::RunReporter(const JobSpec& spec, const NodePolicy& policy, const RankLogs& logs,
                         Console& console, Recorder& recorder,
                         std::function<std::optional<SaveNews>()> save_news)
    : spec_(spec),
      policy_(policy),
      logs_(logs),
      console_(console),
      recorder_(recorder),
      save_news_(std::move(save_news)) {
  recorder_.AddEvent(Json::Object{
      {"event", "run_started"},
      {"version", kHistoryVersion},
      {"run_id", spec.run_id},
      {"host", HostName()},
      {"pid", getpid()},
      {"pid_started", static_cast<int64_t>(ReadProcess(getpid()).value_or(Process()).id.started)},
      {"pid_scope", PidScope()},
      {"checkpoint_dir", spec.real_checkpoint_folder},
      {"command", spec.title.substr(0, 2000)}});
}

void RunReporter::Record(const char* name, Json::Object fields) {
  fields.insert(fields.begin(), {{"event", name}, {"attempt", attempt_number_}});
  recorder_.AddEvent(std::move(fields));
}

void RunReporter::AttemptStarted(int number) {
  attempt_number_ = number;
  attempt_started_ = UnixTime();
  has_steps_ = stopping_ = false;
  stall_at_stop_.reset();
  PrintEvent("attempt_started");
  if (policy_.placement().node_rank == 0 && !std::exchange(has_pruned_, true))
    recorder_.PrunePastRuns();
  if (!policy_.is_preflight())
    Record("attempt_started",
           {{"nodes", policy_.placement().nodes}, {"world_size", policy_.placement().world_size}});
}

void RunReporter::StepsHaveBegun() {
  if (!std::exchange(has_steps_, true)) Record("steps_began", {});
}

void RunReporter::AttemptStopping() {
  if (!std::exchange(stopping_, true)) PrintEvent("attempt_stopping");
}

void RunReporter::AttemptEnded(Cleanup cleanup, std::vector<RankPace> paces) {
  outcome_.paces = std::move(paces);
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
void RunReporter::RecordCause(std::optional<Cause> cause, bool recycled, bool reformed) {
  if (!std::exchange(awaits_cause_, false)) return;
  if (cause) cause->traceback = std::string();
  AttemptRecord& record = outcome_.history.back();
  record.recycled = recycled;
  record.reformed = reformed;
  record.cause = std::move(cause);
}

void RunReporter::LoaderRenewed(int rank, Bytes freed) {
  ++outcome_.loader_renewals;
  Record("loader_renewed", {{"rank", rank}, {"freed_bytes", freed}});
}

void RunReporter::JobHasSaved() {
  if (const std::optional<SaveNews> news = save_news_())
    Record("saved", {{"path", news->PathOf(news->saves.name)}});
}

Cause RunReporter::WithSaves(Cause cause) const {
  if (const std::optional<SaveNews> news = save_news_())
    std::ranges::move(Describe(*news), std::back_inserter(cause.details));
  return cause;
}

void RunReporter::PrintNotice(const action::PrintNotice& news) {
  console_.Say(ClosingBlock(Headline(news.cause, spec_.has_ranks), news.cause, {}));
  for (const Detail& detail : news.cause.details) {
    if (detail.label == "grows") grows_ = detail;
  }
  Json forecast;
  if (const auto& leak = news.forecast) {
    forecast = Json::Object{{"of_vram", leak->of_vram},
                            {"limit", leak->limit},
                            {"seconds", ToSeconds(leak->time_to_limit)}};
  }
  Record("notice", {{"cause", CauseJson(news.cause, spec_.has_ranks)}, {"forecast", forecast}});
}

std::string RunReporter::ShowHungStacks(const std::vector<RankStack>& stacks, Cause& cause) {
  const std::string text = FormatHungStacks(stacks, spec_.has_ranks);
  if (recorder_.keeps_logs()) {
    const std::string path = logs_.attempt_folder() + "/stacks.txt";
    recorder_.AddFile(path, text);
    cause.details.push_back({"stacks", path});
  }
  std::string message =
      DescribeHungJob(text, spec_.has_ranks || stacks.size() > 1, stall_at_stop_.has_value());
  console_.Say(message);
  return message;
}

void RunReporter::StoppedInStall(const std::vector<RankStack>& stacks, Cause stall) {
  ShowHungStacks(stacks, stall_at_stop_.emplace(std::move(stall)));
}

void RunReporter::StallEnded(Duration lasted) {
  console_.Say("the ranks' wait has ended after " + FormatDuration(lasted));
  Record("stall_ended", {{"seconds", ToSeconds(lasted)}});
}

void RunReporter::Announce(const Restart& restart) {
  using Kind = Restart::Kind;
  if (restart.kind == Kind::kPreflightPassed) return;
  const char* next = restart.kind == Kind::kReform    ? "re-form"
                     : restart.kind == Kind::kRecycle ? "recycle"
                                                      : "restart";
  Record("interlude", {{"cause", CauseJson(restart.cause, spec_.has_ranks)},
                       {"next", next},
                       {"note", restart.note}});
  RecordCause(restart.cause, restart.kind == Kind::kRecycle, restart.kind == Kind::kReform);
  if (restart.kind != Kind::kRecycle && restart.cause) {
    Cause cause = *restart.cause;
    cause.details.push_back({next, restart.note});
    if (restart.kind == Kind::kRestart) {
      cause = repeats_.ForRestart(std::move(cause), attempt_number_);
    }
    console_.Say(Explanation(WithSaves(std::move(cause))));
  } else if (!restart.note.empty()) {
    console_.Say(restart.note);
  }
}

void RunReporter::Rejoining(Cause cause) {
  RecordCause(cause, false, true);
  cause.details.push_back({"re-form", "no rank runs here now; this node tries to join again"});
  console_.Say(Explanation(std::move(cause)));
}

std::function<std::vector<std::string>()> RunReporter::JobEnded() {
  const Findings& findings = policy_.plan().findings;
  const Verdict& verdict = outcome_.verdict = policy_.verdict();
  const bool recycled = !findings.failure && findings.recycle;
  const bool lost_node = verdict.cause && verdict.cause->kind == CauseKind::kNodeLost;
  RecordCause(lost_node  ? verdict.cause
              : recycled ? findings.recycle->cause
                         : findings.failure,
              recycled, false);
  if (verdict.cause) outcome_.verdict.cause = WithSaves(*verdict.cause);
  if (std::optional<Cause>& cause = outcome_.verdict.cause;
      stall_at_stop_ && cause && cause->kind == CauseKind::kInterrupted) {
    std::ranges::copy(stall_at_stop_->details, std::back_inserter(cause->details));
    cause->traceback = stall_at_stop_->traceback;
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
  if (recorder_.is_on()) Record("job_ended", {{"report", MakeReport(outcome_, spec_.has_ranks)}});
  const std::string ending = Ending();
  if (!ending.empty()) console_.Say(ending);
  recorder_.AddEnding(Json::Object{{"version", kEndingVersion},
                                   {"time", UnixTime()},
                                   {"exit_code", verdict.exit_code},
                                   {"text", ending}});
  if (!policy_.attempt()) recorder_.PrunePastRuns();
  return ReportWriter();
}

std::string RunReporter::Ending() {
  const Verdict& verdict = outcome_.verdict;
  if (!verdict.error.empty()) return verdict.error;
  Cause finish = verdict.cause ? *verdict.cause : WithSaves({});
  if (outcome_.loader_renewals > 0)
    finish.details.push_back({"renewed", Counted(outcome_.loader_renewals, "loader worker")});
  if (verdict.cause) return Explanation(repeats_.ForVerdict(finish, spec_.has_ranks));
  if (outcome_.counters.recycles > 0)
    finish.details.push_back({"recycled", Counted(outcome_.counters.recycles, "time")});
  if (grows_ && outcome_.loader_renewals + outcome_.counters.recycles > 0)
    finish.details.push_back(*grows_);
  if (const std::vector<Detail> earlier = repeats_.DescribeEarlier(spec_.has_ranks);
      !earlier.empty()) {
    finish.details.push_back({"restarts", std::to_string(outcome_.counters.restarts)});
    std::ranges::copy(earlier, std::back_inserter(finish.details));
  }
  std::string leftovers = LeftoverNotice(untold_cleanup_, spec_.rules.linger);
  if (finish.details.empty()) return leftovers;
  return ClosingBlock(leftovers.empty() ? "the job finished" : leftovers, finish, {});
}

bool RunReporter::IsOfThisNode(const Cause& cause) const {
  return policy_.attempt() && cause.local_rank &&
         (cause.inner_local_rank
              ? cause.host == HostName()
              : cause.rank == policy_.placement().first_rank + *cause.local_rank);
}

std::string RunReporter::Explanation(Cause cause) {
  if (std::exchange(timed_out_, false)) {
    cause.details.push_back(
        {"forced", fmt::format("SIGKILL for what still ran after {} (--shutdown-timeout)",
                               FormatDuration(spec_.rules.shutdown_timeout))});
  }
  const std::string logs = IsOfThisNode(cause) ? logs_.KeptFolder(*cause.local_rank) : "";
  if (!logs.empty()) cause.details.push_back({"logs", logs});
  return ClosingBlock(Headline(cause, spec_.has_ranks), cause, std::exchange(untold_cleanup_, {}));
}

std::function<std::vector<std::string>()> RunReporter::ReportWriter() const {
  const std::optional<Cause>& cause = outcome_.verdict.cause;
  const bool blames_rank = spec_.has_ranks && cause && cause->local_rank;
  return [path = spec_.report_path, cause,
          report = spec_.report_path ? MakeReport(outcome_, spec_.has_ranks).Pretty() : "",
          error_file = blames_rank ? LookupNonEmpty(spec_.environment, "TORCHELASTIC_ERROR_FILE")
                                   : std::nullopt,
          ranks_file =
              blames_rank && IsOfThisNode(*cause) ? logs_.ErrorFile(*cause->local_rank) : ""] {
    std::vector<std::string> failures;
    const auto check = [&](const Status& written) {
      if (!written) failures.push_back(written.error().message);
    };
    if (path) check(WriteFileAtomically(*path, report));
    if (error_file) check(WriteErrorFile(*error_file, *cause, Headline(*cause, true), ranks_file));
    return failures;
  };
}

void RunReporter::PrintEvent(const char* name) {
  if (!spec_.logs.prints_events || (policy_.is_preflight() && policy_.has_ranks_running())) return;
  const Json event = Json::Object{{"event", name},
                                  {"time", UnixTime()},
                                  {"run_id", spec_.run_id},
                                  {"attempt", attempt_number_}};
  console_.Say(event.Compact());
}

}  // namespace rankrun
