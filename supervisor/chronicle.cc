#include "supervisor/chronicle.h"

#include "base/files.h"
#include "host/net.h"
#include "supervisor/closing_block.h"
#include "supervisor/evidence.h"
#include "supervisor/report.h"

namespace rankrun {
namespace {

constexpr size_t kAttemptsRemembered = 100;

}  // namespace

Chronicle::Chronicle(const JobSpec& spec, const Job& job, const RankLogs& logs, Console& console,
                     Recorder& recorder)
    : spec_(spec), job_(job), logs_(logs), console_(console), recorder_(recorder) {
  recorder_.AddEvent(Json::Object{{"event", "run_started"},
                                  {"version", kHistoryVersion},
                                  {"run_id", spec.run_id},
                                  {"host", HostName()},
                                  {"command", spec.title.substr(0, 2000)}});
}

void Chronicle::Record(const char* name, Json::Object fields) {
  fields.insert(fields.begin(), {{"event", name}, {"attempt", attempt_number_}});
  recorder_.AddEvent(std::move(fields));
}

void Chronicle::AttemptStarted(int number) {
  attempt_number_ = number;
  attempt_started_ = UnixTime();
  stopping_ = false;
  PrintEvent("attempt_started");
  if (!job_.is_preflight())
    Record("attempt_started",
           {{"nodes", job_.seat().nodes}, {"world_size", job_.seat().world_size}});
}

void Chronicle::AttemptStopping() {
  if (!std::exchange(stopping_, true)) PrintEvent("attempt_stopping");
}

void Chronicle::AttemptEnded(Cleanup cleanup) {
  outcome_.cleanup.Add(cleanup);
  if (recorder_.is_on()) {  // the total, since earlier lines may be trimmed
    const SweepResult& ipc = outcome_.cleanup.ipc;
    const Cleanup total{.processes = outcome_.cleanup.processes,
                        .ipc = {ipc.semaphores, ipc.segments, ipc.folders, ipc.bytes}};
    Record("attempt_ended",
           {{"cleanup", CleanupJson(cleanup)}, {"cleanup_total", CleanupJson(total)}});
  }
  untold_cleanup_ = std::move(cleanup);

  if (job_.is_preflight()) return;
  const Attempt& attempt = *job_.attempt();
  std::vector<AttemptRecord>& history = outcome_.history;
  if (history.size() == kAttemptsRemembered) history.erase(history.begin());
  history.push_back({attempt_number_, attempt_started_, Clock::now() - attempt.started_at(),
                     job_.seat().nodes, job_.seat().world_size});
  timed_out_ = attempt.timed_out();
  awaits_cause_ = true;
}

// The cause is the whole job's, and so comes later than this node's end of the attempt.
void Chronicle::RecordCause(std::optional<Cause> cause, bool recycled, bool reformed) {
  if (!std::exchange(awaits_cause_, false)) return;
  if (cause) cause->traceback = std::string();
  AttemptRecord& record = outcome_.history.back();
  record.recycled = recycled;
  record.reformed = reformed;
  record.cause = std::move(cause);
}

void Chronicle::Tell(const action::Tell& news) {
  console_.Say(ClosingBlock(Headline(news.cause, spec_.has_ranks), news.cause, {}));
  Json forecast;
  if (const auto& leak = news.forecast) {
    forecast = Json::Object{{"of_vram", leak->of_vram},
                            {"limit", leak->limit},
                            {"seconds", ToSeconds(leak->time_to_limit)}};
  }
  Record("notice", {{"cause", CauseJson(news.cause, spec_.has_ranks)}, {"forecast", forecast}});
}

void Chronicle::Announce(const Interlude& interlude) {
  using Kind = Interlude::Kind;
  if (interlude.kind == Kind::kPreflightPassed) return;
  const char* next = interlude.kind == Kind::kRestart   ? "restart"
                     : interlude.kind == Kind::kRecycle ? "recycle"
                                                        : "re-form";
  Record("interlude", {{"cause", CauseJson(interlude.cause, spec_.has_ranks)},
                       {"next", next},
                       {"note", interlude.note}});
  RecordCause(interlude.cause, interlude.kind == Kind::kRecycle, interlude.kind == Kind::kReform);
  if (interlude.kind != Kind::kRecycle && interlude.cause) {
    Cause cause = *interlude.cause;
    cause.details.push_back({next, interlude.note});
    Explain(std::move(cause));
  } else if (!interlude.note.empty()) {
    console_.Say(interlude.note);
  }
}

void Chronicle::Rejoining(Cause cause) {
  RecordCause(cause, false, true);
  cause.details.push_back({"re-form", "no rank runs here now; this node tries to join again"});
  Explain(std::move(cause));
}

std::function<std::vector<std::string>()> Chronicle::JobEnded() {
  const Findings& findings = job_.plan().findings;
  const Verdict& verdict = outcome_.verdict = job_.verdict();
  const bool recycled = !findings.failure && findings.recycle;
  const bool lost_node = verdict.cause && verdict.cause->kind == CauseKind::kNodeLost;
  RecordCause(lost_node  ? verdict.cause
              : recycled ? findings.recycle->cause
                         : findings.failure,
              recycled, false);
  outcome_.run_id = spec_.run_id;
  outcome_.ledger = job_.plan().ledger;
  if (job_.attempt()) {
    outcome_.seat = job_.seat();
    outcome_.ranks = job_.attempt()->ranks();
  }
  PrintEvent("job_ended");
  if (recorder_.is_on()) Record("job_ended", {{"report", MakeReport(outcome_, spec_.has_ranks)}});
  TellVerdict();
  return ReportWriter();
}

void Chronicle::TellVerdict() {
  const Verdict& verdict = outcome_.verdict;
  if (!verdict.error.empty()) return console_.Say(verdict.error);
  if (verdict.cause) return Explain(*verdict.cause);
  const std::string notice = LeftoverNotice(untold_cleanup_, spec_.rules.linger);
  if (!notice.empty()) console_.Say(notice);
}

bool Chronicle::IsOfThisNode(const Cause& cause) const {
  return job_.attempt() && cause.local_rank &&
         cause.rank == job_.seat().first_rank + *cause.local_rank;
}

void Chronicle::Explain(Cause cause) {
  if (std::exchange(timed_out_, false)) {
    cause.details.push_back(
        {"forced", fmt::format("SIGKILL for what still ran after {} (--shutdown-timeout)",
                               FormatDuration(spec_.rules.shutdown_timeout))});
  }
  const std::string logs = IsOfThisNode(cause) ? logs_.KeptFolder(*cause.local_rank) : "";
  if (!logs.empty()) cause.details.push_back({"logs", logs});
  console_.Say(
      ClosingBlock(Headline(cause, spec_.has_ranks), cause, std::exchange(untold_cleanup_, {})));
}

std::function<std::vector<std::string>()> Chronicle::ReportWriter() const {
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

void Chronicle::PrintEvent(const char* name) {
  if (!spec_.logs.prints_events || (job_.is_preflight() && job_.has_ranks_running())) return;
  const Json event = Json::Object{{"event", name},
                                  {"time", UnixTime()},
                                  {"run_id", spec_.run_id},
                                  {"attempt", attempt_number_}};
  console_.Say(event.Compact());
}

}  // namespace rankrun
