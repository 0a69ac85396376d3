#include "host/kernel_features.h"

#include <linux/netlink.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "base/files.h"
#include "base/text.h"
#include "host/process/process.h"

namespace rankrun {

bool KernelDividesSharedPages() {
  static const bool kDivides = Exists("/proc/self/smaps_rollup") &&
                               Contains(ReadFile("/proc/self/status").value_or(""), "RssAnon:");
  return kDivides;
}

bool KernelShowsSignalHandlers() {
  static const bool kShows = [] {
    const auto before = std::signal(SIGURG, [](int /*signal*/) {});
    const bool shows = ReadProcess(getpid()).value_or(Process()).caught_signals != 0;
    std::signal(SIGURG, before);
    return shows;
  }();
  return kShows;
}

bool KernelListsChildren() {
  static const bool kLists = Exists("/proc/thread-self/children");
  return kLists;
}

bool KernelHasSubreapers() {
  static const bool kHas = [] {
    const auto works = [] { return prctl(PR_SET_CHILD_SUBREAPER, 1) == 0; };
    if (getpid() != 1) return works();
    const pid_t child = fork();  // init is one anyway
    if (child == 0) _exit(works() ? 0 : 1);
    int status = 0;
    return child < 0 || waitpid(child, &status, 0) < 0 || status == 0;
  }();
  return kHas;
}

bool KernelListsSysvSegments() { return Exists("/proc/sysvipc/shm"); }

bool KernelCountsTcpTraffic() {
  static const bool kCounts(Fd(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG)));
  return kCounts;
}

bool ProcHidesOwnProcesses() {
  bool hides = false;  // by the last mount there
  const std::string mounts = ReadFile("/proc/self/mounts", 16 * kMiB).value_or("");
  for (const std::string_view line : Split(mounts, '\n')) {
    if (Contains(line, " /proc proc ")) hides = Contains(line, "hidepid=");
  }
  return hides && geteuid() != 0;
}

}  // namespace rankrun
