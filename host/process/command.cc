#include "host/process/command.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/fd.h"
#include "base/text.h"
#include "host/process/spawn.h"

namespace rankrun {
namespace {

std::string ContentOf(const Fd& file) {
  lseek(file.get(), 0, SEEK_SET);
  return ReadAll(file.get(), 16 * kMiB).value_or("");
}

}  // namespace

Result<std::string> OutputOf(const std::vector<std::string>& argv, const Environment& environment,
                             Duration patience) {
  const std::string name = Printable(argv.at(0));
  const Result<std::string> program = FindProgram(argv[0], environment);
  if (!program) return Fail("cannot run {}: {}", name, program.error().message);
  // Files, since a child of the command could hold a pipe open for ever.
  const Fd out(memfd_create("stdout", MFD_CLOEXEC));
  const Fd err(memfd_create("stderr", MFD_CLOEXEC));
  if (!out || !err) return FailWithErrno("cannot run {}", name);
  RANKRUN_ASSIGN(const Fd null, Open("/dev/null", O_RDONLY));
  const Result<ProcessId> child = Spawn({.program = *program,
                                         .argv = argv,
                                         .environment = ToEntries(environment),
                                         .streams = {null.get(), out.get(), err.get()},
                                         .dies_with_parent = true});
  if (!child) return Fail("cannot run {}: {}", name, child.error().message);

  const std::optional<int> status = AwaitChild(*child, Clock::now() + patience);
  if (!status) {
    SignalGroupOf(*child, SIGKILL);
    return Fail("{} did not finish in {}", name, FormatDuration(patience));
  }
  if (status == 0) return ContentOf(out);
  const std::string complaint = ContentOf(err);
  return Fail("{} failed: {}", name, Printable(Split(Trim(complaint), '\n').back()));
}

}  // namespace rankrun
