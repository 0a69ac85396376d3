#include <unistd.h>

#include "base/text.h"
#include "launcher/commands/past/log_files.h"
#include "launcher/commands/subcommand.h"
#include "supervisor/diagnose/log/last_run.h"
#include "supervisor/diagnose/log/log_cause.h"
#include "supervisor/report/closing_block.h"
#include "supervisor/report/report_json.h"

namespace rankrun {

namespace {

constexpr int kExplanationVersion = 1;

struct Explanation {
  std::optional<Account> cause;
  std::vector<Detail> notes;  // on the logs, and not on the failure
  int earlier_failures = 0;
  int64_t lines = 0;
};

Detail NoteOnEarlier(int count, const Cause& latest) {
  const Account account = AccountOf(latest);
  const std::string error = ErrorLineOf(account);
  const auto* quote = latest.Find<LogQuote>();
  return {"earlier",
          fmt::format("{} failed before in this log; {}at line {}, {}{}{}", Counted(count, "run"),
                      count > 1 ? "in the last, " : "", quote != nullptr ? quote->line : 0,
                      Headline(account), error.empty() ? "" : ": ", error)};
}

Result<Explanation> ExplainLogs(const std::vector<LogSource>& sources) {
  Explanation explanation;
  LogRun run;
  std::map<std::string, Detail> notes;
  for (const LogSource& source : sources) {
    RANKRUN_ASSIGN(ReadLog log, ReadLogFrom(source));
    SettleLastRun(log);
    explanation.lines += log.lines;
    explanation.earlier_failures = std::max(explanation.earlier_failures, log.earlier_failures);
    if (const std::optional<Cause> before = ExplainLog(log.before))
      notes["earlier"] = NoteOnEarlier(log.earlier_failures, *before);
    if (log.rankrun)
      notes["rankrun"] = {
          "also",
          fmt::format("it ran under rankrun, which saw more than a log has; see line {}: {}",
                      log.rankrun->line, log.rankrun->text)};
    AddFile(std::move(log.last), sources.size() > 1 ? source.path : "", run);
  }
  if (const std::optional<Cause> cause = ExplainLog(run)) explanation.cause = AccountOf(*cause);
  for (const auto& [name, note] : notes) explanation.notes.push_back(note);
  return explanation;
}

Result<int> RunExplain(const Arguments& arguments) {
  if (arguments.operands.empty() && isatty(STDIN_FILENO) == 1)
    return Fail(
        "explain needs a log: name a file or a folder, pipe one in, or give - to paste one");
  RANKRUN_ASSIGN(
      const std::vector<LogSource> sources,
      FindLogs(arguments.operands.empty() ? std::vector<std::string>{"-"} : arguments.operands));
  RANKRUN_ASSIGN(Explanation explanation, ExplainLogs(sources));
  auto& [cause, notes, earlier_failures, lines] = explanation;
  if (cause) std::ranges::copy(notes, std::back_inserter(cause->details));
  if (arguments.Has("json")) {
    Json::Array files;
    for (const LogSource& source : sources) files.emplace_back(source.path);
    return Print(Json(Json::Object{{"version", kExplanationVersion},
                                   {"root_cause", CauseJson(cause)},
                                   {"earlier_failures", earlier_failures},
                                   {"files", std::move(files)},
                                   {"lines", lines}})
                     .Pretty());
  }
  const auto is_of_rankrun = [](const Detail& note) { return note.label == "also"; };
  const std::string headline = cause ? Printable(Headline(*cause))
                               : std::ranges::any_of(notes, is_of_rankrun)
                                   ? "this log has nothing to add to what rankrun said in it"
                                   : fmt::format(
                                         "no failure shows in {} ({}); the job finished or still "
                                         "runs, or it ended without a word",
                                         earlier_failures > 0 ? "the last run"
                                         : sources.size() > 1 ? "these logs"
                                                              : "this log",
                                         Counted(lines, "line"));
  const std::string block = ClosingBlock(headline, cause.value_or(Account{.details = notes}), {});
  return Print("rankrun: " + block + "\n");
}

}  // namespace

Subcommand ExplainSubcommand() {
  return {
      "explain",
      "[--json] [LOG...]",
      "say why a job failed, from its log",
      "Says why a job that ran without rankrun failed. A LOG is its output, such as "
      "slurm-123.out,\n"
      "or torchrun's --log-dir. Several are taken as parts of one job. Without any, or for -, it\n"
      "reads standard input.",
      {{"json", "", "Print JSON, with the report's root_cause"}},
      SIZE_MAX,
      RunExplain};
}

}  // namespace rankrun
