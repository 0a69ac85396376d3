#include "launcher/commands/report.h"

#include "base/console.h"
#include "base/files.h"
#include "base/text.h"
#include "launcher/commands/report_page.h"

namespace rankrun {
namespace {

Result<int> RunReport(const Arguments& arguments) {
  if (arguments.operands.empty())
    return Fail("no folder given; use rankrun report DIR, with the job's --log-dir");
  RANKRUN_ASSIGN(const RecordedRun run, LoadRecordedRun(arguments.operands));
  if (run.other_runs > 0) {
    SayNow(fmt::format("this is the latest job there, run {}; for {}, give its own folder",
                       Printable(run.run_id), run.other_runs == 1 ? "the other run" : "another"));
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
  return {
      "report",
      "[FLAGS] DIR...",
      "make an HTML page of a run's memory",
      "Turns a run's --log-dir, or those of its nodes, into one HTML page, and prints its path.",
      {{"output", "FILE", "Where to write it, or - for stdout (default DIR/report.html)", 'o'}},
      SIZE_MAX,
      RunReport};
}

}  // namespace rankrun
