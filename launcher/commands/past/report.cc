#include "base/console.h"
#include "base/files.h"
#include "base/text.h"
#include "launcher/commands/past/report_page.h"
#include "launcher/commands/subcommand.h"
#include "supervisor/history/past_runs.h"

namespace rankrun {
namespace {

Result<int> RunReport(const Arguments& arguments) {
  std::vector<std::string> folders = arguments.operands;
  if (folders.size() <= 1 && !Exists(arguments.Operand().value_or(""))) {
    const Result<PastRun> past = FindPastRun(arguments.Operand().value_or("last"));
    if (!past && folders.empty())
      return Fail("{}, or give the job's --log-dir", past.error().message);
    // A mistyped folder must not become whichever run has that in its command.
    if (past && (folders.empty() || folders[0] == "last" || past->IsNamed(folders[0])))
      folders = past->Folders();
  }
  RANKRUN_ASSIGN(const RecordedRun run, LoadRecordedRun(folders));
  if (run.other_runs > 0) {
    PrintMessageNow(fmt::format("this is the latest job there, run {}; for {}, give its own folder",
                                Printable(run.run_id),
                                run.other_runs == 1 ? "the other run" : "another"));
  }
  const std::string path = arguments.Last("output").value_or(run.folder + "/report.html");
  if (path == "-") return Print(FormatReportPage(run));
  if (const Status written = WriteFileAtomically(path, FormatReportPage(run)); !written) {
    return Fail("{}; choose another place with --output", written.error().message);
  }
  return Print(path + "\n");
}

}  // namespace

Subcommand ReportSubcommand() {
  return {"report",
          "[FLAGS] [JOB|DIR...]",
          "make an HTML page of a run's memory",
          "Makes an HTML page of your last run, and prints its path. Or give a JOB from rankrun "
          "history,\n"
          "or a run's --log-dir, or those of its nodes.",
          {{"output", "FILE", "Where to write it, or - for stdout (default DIR/report.html)", 'o'}},
          SIZE_MAX,
          RunReport};
}

}  // namespace rankrun
