#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/console.h"
#include "base/exit_codes.h"
#include "base/files.h"
#include "base/text.h"
#include "host/gpu/gpu_probe.h"
#include "host/process/spawn.h"
#include "launcher/commands/subcommand.h"
#include "launcher/job_file/job_file.h"
#include "launcher/options/completion.h"
#include "launcher/options/dry_run.h"
#include "launcher/options/help.h"
#include "launcher/options/manual.h"
#include "launcher/options/resolve.h"
#include "launcher/options/unattended.h"
#include "launcher/slurm/defaults.h"
#include "launcher/slurm/requeue.h"
#include "launcher/slurm/wrapper.h"
#include "launcher/slurm/wrapper_link.h"
#include "supervisor/keeper/keeper.h"
#include "supervisor/keeper/rank_command.h"
#include "supervisor/report/report_json.h"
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
  PrintMessageNow(error.message);
  return exit_code;
}

int PrintOrRefuse(const Result<std::string>& text) {
  return text ? Print(*text) : Refuse(text.error());
}

Result<ResolvedJob> Configure(const CommandLine& line, const Environment& environment,
                              Settings& settings) {
  RANKRUN_TRY(ApplySettings(line, environment, settings));
  RANKRUN_TRY(ApplyUnattendedDefaults(settings));
  RANKRUN_TRY(ApplySlurmDefaults(settings));
  return Resolve(settings);
}

int Launch(const std::vector<std::string>& arguments) {
  const Result<CommandLine> line = ParseCommandLine(arguments);
  if (!line) return Refuse(line.error());
  if (line->Find("help") != nullptr) return Print(HelpText(line->mode));
  if (line->Find("version") != nullptr) return Print("rankrun " RANKRUN_VERSION "\n");
  if (line->Find("print-schema") != nullptr) return Print(JobFileSchema());
  if (line->Find("print-manual") != nullptr) return Print(ManualPage());
  if (const Flag* shell = line->Find("print-completion"))
    return PrintOrRefuse(CompletionScript(shell->value));

  Environment environment = CurrentEnvironment();
  const Fd wrapper = ConnectToWrapper(environment);
  Settings settings;
  settings.spec.command_line = "rankrun";
  for (const std::string& word : arguments) settings.spec.command_line += " " + ShellQuoted(word);
  const Result<ResolvedJob> job = Configure(*line, environment, settings);
  if (!job) {
    const int exit_code = Refuse(
        job.error(), settings.dry_run == DryRun::kNo ? settings.spec.report_path : std::nullopt);
    SendVerdictToWrapper(wrapper, {exit_code});
    return exit_code;
  }
  for (const std::string& warning : job->warnings) PrintMessageNow(warning);
  if (settings.dry_run == DryRun::kSettings) return Print(DescribeDryRun(settings, *job));
  if (settings.dry_run == DryRun::kJobFile) return PrintOrRefuse(FormatJobFile(settings));
  const RunResult result = Supervise(job->spec, wrapper.get());
  SendVerdictToWrapper(wrapper, result.verdict);
  RequeueIfDue(settings, result);
  return result.verdict.exit_code;
}

int RunHelper(const std::vector<std::string>& argv) {
  prctl(PR_SET_NAME, argv[0].c_str());
  const auto number = [&](size_t at) { return ToNumber<int>(argv[at]).value_or(-1); };
  if (argv[0] == GpuProbe::kRole) return RunGpuProbe(number(1));
  if (argv.size() == 4) return RunKeeper(number(1), {}, {number(2), number(3)});
  std::vector<int> fds_for_rank = InheritedFds();
  std::erase(fds_for_rank, number(1));
  return RunKeeper(number(1), fds_for_rank);
}

int Main(const std::vector<std::string>& argv) {
  if (argv.size() > 1 && (argv[0] == kKeeperRole || argv[0] == GpuProbe::kRole))
    return RunHelper(argv);
  FillClosedStreams();
  if (argv.size() > 1 && argv[1] == "slurm") return RunSlurmWrapper({argv.begin() + 2, argv.end()});
  for (const Subcommand& subcommand : AllSubcommands()) {
    if (argv.size() < 2 || argv[1] != subcommand.name) continue;
    // A script or program of that name still runs, as it would under torchrun.
    if (const std::string& name = subcommand.name;
        std::set<std::string>{"history", "explain", "restart", "stop", "profile", "logs"}.contains(
            name) &&
        (Exists(name + "/__main__.py") || (Exists(name) && !IsFolder(name))))
      break;
    const Result<int> exit_code = RunSubcommand(subcommand, {argv.begin() + 2, argv.end()});
    return exit_code ? *exit_code : Refuse({exit_code.error().message});
  }
  return Launch({argv.begin() + (argv.empty() ? 0 : 1), argv.end()});
}

}  // namespace
}  // namespace rankrun

int main(int argc, char** argv) {
  try {
    return rankrun::Main({argv, argv + argc});
  } catch (const std::exception& error) {  // the keepers end the job
    rankrun::PrintMessageNow(std::string("cannot go on: ") + error.what());
    return rankrun::kExitLauncherFailed;
  }
}
