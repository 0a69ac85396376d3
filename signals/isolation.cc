#include "signals/isolation.h"

#include <poll.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/exit_codes.h"
#include "base/files.h"
#include "host/ipc/object.h"
#include "host/process/process.h"
#include "signals/reaper.h"
#include "signals/router.h"

namespace rankrun {
namespace {

constexpr int kNamespaces = CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNS;

Status EnterNamespaces() {
  if (unshare(kNamespaces) == 0) return kOk;  // root needs no user namespace
  const uid_t uid = geteuid();
  const gid_t gid = getegid();
  if (unshare(kNamespaces | CLONE_NEWUSER) != 0) return FailWithErrno("cannot make namespaces");
  RANKRUN_TRY(WriteExistingFile("/proc/self/setgroups", "deny"));
  RANKRUN_TRY(WriteExistingFile("/proc/self/uid_map", fmt::format("{0} {0} 1", uid)));
  return WriteExistingFile("/proc/self/gid_map", fmt::format("{0} {0} 1", gid));
}

Status MountPrivateFolders() {
  // A new tmpfs would otherwise ignore the limit that the site set on the old one.
  const std::optional<ShmSpace> space = ReadShmSpace();
  const std::string options = "mode=1777" + (space ? fmt::format(",size={}", space->size) : "");
  if (mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr) != 0 ||
      mount("tmpfs", SHM_FOLDER, "tmpfs", MS_NOSUID | MS_NODEV, options.c_str()) != 0) {
    return FailWithErrno("cannot mount a private /dev/shm");
  }
  if (mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, nullptr) != 0) {
    return FailWithErrno("cannot mount a private /proc");
  }
  return kOk;
}

[[noreturn]] void RelayFromOutside(SignalInbox inbox, const std::set<int>& stop_signals,
                                   ProcessId init) {
  EventLoop loop;
  const auto relay = [&](int signal) { SignalProcess(init, signal); };
  const auto reap = [&] {
    ReapChildren([&](pid_t pid, ExitStatus status) {
      if (pid == init.pid) _exit(status.shell_code());
    });
  };
  const SignalRouter router(loop, std::move(inbox), stop_signals,
                            {.stop = relay,
                             .notify = relay,
                             .pause = [&] { relay(SIGTSTP); },
                             .resume = [&](Duration) { relay(SIGCONT); },
                             .reap = reap});
  loop.Run();
  _exit(kExitLauncherFailed);
}

[[noreturn]] void ActAsInit(SignalInbox inbox, Fd lifeline, ProcessId launcher,
                            const std::string& cleaner_name) {
  prctl(PR_SET_NAME, "rr-init");
  std::optional<ExitStatus> status;
  while (!status || std::ranges::count(OwnChildren(), cleaner_name, &Process::name) > 0) {
    pollfd sources[] = {{.fd = inbox.fd(), .events = POLLIN},
                        {.fd = lifeline.get(), .events = POLLIN}};
    poll(sources, 2, -1);
    if (sources[1].revents != 0) {
      lifeline.Reset();
      if (!status) SignalProcess(launcher, SIGKILL);
    }
    while (const std::optional<ReceivedSignal> signal = inbox.Take()) {
      if (signal->number != SIGCHLD && !status) SignalProcess(launcher, signal->number);
    }
    ReapChildren([&](pid_t pid, ExitStatus ended) {
      if (pid == launcher.pid && !status) status = ended;
    });
  }
  _exit(status->shell_code());
}

}  // namespace

Status Isolate(const std::set<int>& stop_signals, const std::string& cleaner_name) {
  // Each of the three reads its own signals from its copy of this descriptor.
  RANKRUN_ASSIGN(SignalInbox inbox, SignalRouter::OpenInbox(stop_signals));
  RANKRUN_ASSIGN(Pipe lifeline, MakePipe());
  RANKRUN_TRY(EnterNamespaces());
  const pid_t init = fork();
  if (init < 0) return FailWithErrno("cannot start a process");
  if (init > 0) RelayFromOutside(std::move(inbox), stop_signals, ProcessId::OfUnreapedChild(init));

  lifeline.write.Reset();
  setsid();  // or the terminal's signals would arrive both directly and relayed
  RANKRUN_TRY(MountPrivateFolders());
  const pid_t launcher = fork();
  if (launcher < 0) return FailWithErrno("cannot start a process");
  if (launcher > 0)
    ActAsInit(std::move(inbox), std::move(lifeline.read), ProcessId::OfUnreapedChild(launcher),
              cleaner_name);
  return kOk;
}

}  // namespace rankrun
