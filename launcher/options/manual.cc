#include "launcher/options/manual.h"

#include "base/text.h"
#include "launcher/commands/subcommand.h"
#include "launcher/options/options.h"

namespace rankrun {
namespace {

constexpr const char* kStart = R"(.TH RANKRUN 1
.SH NAME
rankrun \- run a PyTorch job as torchrun does, and leave nothing behind
.SH SYNOPSIS
.nf
\fBrankrun\fR [FLAGS] SCRIPT [ARGS]
\fBrankrun launch\fR [FLAGS] SCRIPT [ARGS]
\fBrankrun exec\fR [FLAGS] \-\- COMMAND
\fBrankrun slurm\fR [SRUN FLAGS] \-\- [FLAGS] SCRIPT [ARGS]
.fi
.SH DESCRIPTION
rankrun starts a job's ranks, holds each to a memory budget, explains every death, and removes the
processes and shared memory that they leave.
\fBlaunch\fR stands for python \-m torch.distributed.launch, \fBexec\fR supervises one command that
starts its own ranks, and \fBslurm\fR runs rankrun on each node through srun.
.PP
Each flag can also be set as RANKRUN_NAME, and torchrun's as PET_NAME.
A duration is in seconds unless it has a unit. Sizes are binary.
.SH OPTIONS
)";

constexpr const char* kEnd = R"(.SH EXIT STATUS
The failed rank's own; 128+N for signal N; 2 for bad usage; 124 for a hang; 125 if rankrun failed;
126 or 127 if the program cannot be run; 137 for a memory budget or the node guard.
.SH SEE ALSO
The manual in share/doc/rankrun.
)";

std::string RoffEscaped(std::string_view text) {
  return "\\&" + ReplaceAll(ReplaceAll(text, "\\", "\\e"), "-", "\\-");
}

std::string Entry(char letter, std::string_view name, std::string_view value_name,
                  std::string_view help) {
  const std::string flags =
      (letter != 0 ? fmt::format("-{}, --", letter) : "--") + std::string(name);
  return fmt::format(".TP\n\\fB{}\\fR {}\n{}\n", RoffEscaped(flags), RoffEscaped(value_name),
                     RoffEscaped(help));
}

}  // namespace

std::string ManualPage() {
  std::string page = kStart;
  std::string_view group;
  for (const Option& option : AllOptions()) {
    if (std::exchange(group, option.group) != option.group) page += fmt::format(".SS {}\n", group);
    page += Entry(option.letter, option.name, option.value_name, option.help);
  }
  page += ".SH COMMANDS\n";
  for (const Subcommand& command : AllSubcommands()) {
    page += fmt::format(".SS rankrun {} {}\n{}\n", command.name, RoffEscaped(command.synopsis),
                        RoffEscaped(command.description));
    for (const SubcommandFlag& flag : command.flags)
      page += Entry(flag.letter, flag.name, flag.value_name, flag.help);
  }
  return page + kEnd;
}

}  // namespace rankrun
