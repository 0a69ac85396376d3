#pragma once

#include <sys/types.h>

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/units.h"
#include "host/environment.h"
#include "host/process/process.h"

namespace rankrun {

inline constexpr int kInheritStream = -1;

struct SpawnRequest {
  std::string program;  // a path
  std::vector<std::string> argv;
  std::vector<std::string> environment;
  std::array<int, 3> streams = {kInheritStream, kInheritStream, kInheritStream};
  std::vector<int> passed_fds;  // kept under the same numbers; all others are closed
  bool dies_with_parent = false;
  // Otherwise the child starts with all signals blocked, as rankrun's own helpers want.
  bool unblocks_signals = true;
  // Runs in the child just before exec, so it must take no lock that another thread could hold.
  std::function<void()> prepare;
};

// Starts a process as the leader of a new session, with default signal handling (an ignored
// SIGHUP stays ignored). The caller reaps it. Call from the main thread, with SIGCHLD blocked.
Result<ProcessId> Spawn(const SpawnRequest& request);

// A request to run this very program as the helper `role`, which main() finds in argv[0].
// It works even if the file has since been replaced.
SpawnRequest HelperRequest(const std::string& role, int socket_fd);

// The same as a copy of this process, which saves loading the program. Only while this process is
// small and has one thread. `run` gives its status, and above stderr it keeps only `fds`.
Result<ProcessId> ForkHelper(const char* role, std::vector<int> fds,
                             const std::function<int()>& run);

// Reaps a child and gives its wait status, unless it has not ended by then.
std::optional<int> AwaitChild(ProcessId child, Instant give_up_at);

std::string SearchPath(const Environment& environment);
// Resolves a command as a shell does. Error::number is ENOENT if there is no such file.
Result<std::string> FindProgram(const std::string& name, const Environment& environment);

// Descriptors above stderr that this process was given.
std::vector<int> InheritedFds();

}  // namespace rankrun
