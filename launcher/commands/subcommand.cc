#include "launcher/commands/subcommand.h"

#include <unistd.h>

#include "base/exit_codes.h"
#include "base/fd.h"

namespace rankrun {

const std::vector<Subcommand>& AllSubcommands() {
  static const std::vector<Subcommand> kAll = {
      StatusSubcommand(),  StacksSubcommand(),  ProfileSubcommand(), RestartSubcommand(),
      StopSubcommand(),    HistorySubcommand(), LogsSubcommand(),    ReportSubcommand(),
      ExplainSubcommand(), CleanSubcommand(),   DoctorSubcommand()};
  return kAll;
}

std::vector<std::string> SubcommandNames() {
  std::vector<std::string> names = {"launch", "exec", "slurm"};
  for (const Subcommand& subcommand : AllSubcommands()) names.push_back(subcommand.name);
  return names;
}

int Print(std::string_view text) { return WriteAll(STDOUT_FILENO, text) ? 0 : kExitLauncherFailed; }

}  // namespace rankrun
