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

void Chronicle::AttemptStarted() {
  attempt_started_ = UnixTime();
  PrintEvent("attempt_started");
}

void Chronicle::AttemptEnded(Cleanup cleanup) {
  outcome_.cleanup.Add(cleanup);
  untold_cleanup_ = std::move(cleanup);

  const Attempt& attempt = job_.attempt();
  std::optional<Cause> cause = attempt.failure();
  const bool recycled = !cause && attempt.recycle();
  if (recycled) cause = attempt.recycle()->cause;
  if (cause) cause->traceback = std::string();
  std::vector<AttemptRecord>& history = outcome_.history;
  if (history.size() == kAttemptsRemembered) history.erase(history.begin());
  history.push_back({outcome_.attempts++, attempt_started_, Clock::now() - attempt.started_at(),
                     recycled, std::move(cause)});
  timed_out_ = attempt.timed_out();
}

void Chronicle::Tell(const Cause& news) {
  console_.Say(ClosingBlock(Headline(news, spec_.has_ranks, HostName()), news, {}));
}

void Chronicle::Restarting(const action::AnnounceRestart& restart) {
  std::string text = fmt::format("{} of {}", restart.restart, spec_.rules.max_restarts);
  if (restart.delay > 0s) {
    text += fmt::format(", in {} as attempts are failing quickly", FormatDuration(restart.delay));
  }
  Cause cause = restart.cause;
  cause.details.push_back({"restart", text});
  Explain(std::move(cause));
}

void Chronicle::JobEnded() {
  outcome_.verdict = job_.verdict();
  outcome_.run_id = spec_.run_id;
  outcome_.restarts = job_.attempts() - 1 - job_.recycles();
  outcome_.recycles = job_.recycles();
  outcome_.ranks = job_.attempt().ranks();
  PrintEvent("job_ended");
  WriteReports();
  if (outcome_.verdict.cause) return Explain(*outcome_.verdict.cause);
  const std::string notice = LeftoverNotice(untold_cleanup_, spec_.rules.linger);
  if (!notice.empty()) console_.Say(notice);
}

void Chronicle::Explain(Cause cause) {
  if (std::exchange(timed_out_, false)) {
    cause.details.push_back(
        {"forced", fmt::format("SIGKILL for what still ran after {} (--shutdown-timeout)",
                               FormatDuration(spec_.rules.shutdown_timeout))});
  }
  const std::string logs = cause.local_rank ? logs_.KeptFolder(*cause.local_rank) : "";
  if (!logs.empty()) cause.details.push_back({"logs", logs});
  console_.Say(ClosingBlock(Headline(cause, spec_.has_ranks, HostName()), cause,
                            std::exchange(untold_cleanup_, {})));
}

void Chronicle::WriteReports() {
  const auto warn_if_failed = [&](const Status& written) {
    if (!written) console_.Say(written.error().message);
  };
  if (spec_.report_path) {
    warn_if_failed(
        WriteFileAtomically(*spec_.report_path, MakeReport(outcome_, spec_.has_ranks).Pretty()));
  }
  const std::optional<Cause>& cause = outcome_.verdict.cause;
  const auto error_file = LookupNonEmpty(spec_.environment, "TORCHELASTIC_ERROR_FILE");
  if (error_file && spec_.has_ranks && cause && cause->local_rank) {
    warn_if_failed(WriteErrorFile(*error_file, *cause, Headline(*cause, true, HostName()),
                                  logs_.ErrorFile(*cause->local_rank)));
  }
}

void Chronicle::PrintEvent(const char* name) {
  if (!spec_.logs.prints_events) return;
  const Json event = Json::Object{{"event", name},
                                  {"time", UnixTime()},
                                  {"run_id", spec_.run_id},
                                  {"attempt", job_.attempts() - 1}};
  console_.Say(event.Compact());
}

}  // namespace rankrun
