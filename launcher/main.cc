#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/console.h"
#include "base/exit_codes.h"
#include "base/fd.h"
#include "base/text.h"
#include "host/gpu_probe.h"
#include "launcher/clean.h"
#include "launcher/completion.h"
#include "launcher/dry_run.h"
#include "launcher/help.h"
#include "launcher/resolve.h"
#include "supervisor/keeper/keeper.h"
#include "supervisor/rank_command.h"
#include "supervisor/report.h"
#include "supervisor/supervisor.h"

namespace rankrun {
namespace {

// Otherwise the next file that is opened would become stdout.
void FillClosedStreams() {
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

int Refuse(const Error& error, const std::optional<std::string>& report_path = {}) {
  const int exit_code = error.number != 0 ? ExitCodeForUnrunnable(error) : kExitUsage;
  if (report_path) WriteReportOfError(*report_path, exit_code, error.message);
  SayNow(error.message);
  return exit_code;
}

int Print(const Result<std::string>& text) {
  if (!text) return Refuse(text.error());
  return WriteAll(STDOUT_FILENO, *text) ? 0 : kExitLauncherFailed;
}

int Launch(const std::vector<std::string>& arguments) {
  const Result<CommandLine> line = ParseCommandLine(arguments);
  if (!line) return Refuse(line.error());
  if (line->Find("help") != nullptr) return Print(HelpText(line->mode));
  if (line->Find("version") != nullptr) return Print(std::string("rankrun " RANKRUN_VERSION "\n"));
  if (const Flag* shell = line->Find("print-completion"))
    return Print(CompletionScript(shell->value));

  Settings settings;
  const Status applied = ApplySettings(*line, CurrentEnvironment(), settings);
  const Result<ResolvedJob> job = applied ? Resolve(settings) : applied.error();
  if (!job) return Refuse(job.error(), settings.dry_run ? std::nullopt : settings.spec.report_path);
  for (const std::string& warning : job->warnings) SayNow(warning);
  return settings.dry_run ? Print(DescribeDryRun(settings, *job)) : Supervise(job->spec);
}

int Main(const std::vector<std::string>& argv) {
  if (argv.size() == 2 && (argv[0] == kKeeperRole || argv[0] == GpuProbe::kRole)) {
    prctl(PR_SET_NAME, argv[0].c_str());
    const int socket_fd = ToNumber<int>(argv[1]).value_or(-1);
    return argv[0] == kKeeperRole ? RunKeeper(socket_fd) : RunGpuProbe(socket_fd);
  }
  FillClosedStreams();
  if (argv.size() > 1 && argv[1] == "clean") return RunClean({argv.begin() + 2, argv.end()});
  return Launch({argv.begin() + (argv.empty() ? 0 : 1), argv.end()});
}

}  // namespace
}  // namespace rankrun

int main(int argc, char** argv) {
  try {
    return rankrun::Main({argv, argv + argc});
  } catch (const std::exception& error) {  // the keepers end the job
    rankrun::SayNow(std::string("cannot go on: ") + error.what());
    return rankrun::kExitLauncherFailed;
  }
}
