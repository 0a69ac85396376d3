#include "host/process/side_command.h"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>

#include "base/files.h"
#include "base/text.h"
#include "host/process/spawn.h"

namespace rankrun {

Result<SideCommand> SideCommand::Start(const std::string& command, const Environment& environment,
                                       std::string_view input) {
  // Files, since a pipe would have to be tended.
  const Fd text(memfd_create("stdin", MFD_CLOEXEC));
  SideCommand started;
  started.output_.Reset(memfd_create("output", MFD_CLOEXEC));
  if (!text || !started.output_) return FailWithErrno("cannot open enough files");
  RANKRUN_TRY(WriteAll(text.get(), input));
  lseek(text.get(), 0, SEEK_SET);
  RANKRUN_ASSIGN(started.id_,
                 Spawn({.program = "/bin/sh",
                        .argv = {"sh", "-c", command},
                        .environment = ToEntries(environment),
                        .streams = {text.get(), started.output_.get(), started.output_.get()},
                        .dies_with_parent = true}));
  return started;
}

void SideCommand::Kill() const { SignalGroupOf(id_, SIGKILL); }

std::string SideCommand::LastLine() const {
  const std::string end =
      ReadFileTail(fmt::format("/proc/self/fd/{}", output_.get()), 300).value_or("");
  return Printable(Split(Trim(end), '\n').back());
}

}  // namespace rankrun
