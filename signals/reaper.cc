#include "signals/reaper.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <cerrno>

#include "base/exit_codes.h"

namespace rankrun {

ExitStatus ExitStatus::FromWait(int wait_status) {
  return WIFSIGNALED(wait_status) ? ExitStatus{.signal = WTERMSIG(wait_status)}
                                  : ExitStatus{.code = WEXITSTATUS(wait_status)};
}

int ExitStatus::shell_code() const { return signal != 0 ? ExitCodeForSignal(signal) : code; }

void BecomeSubreaper() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

bool ReapChildren(const std::function<void(pid_t, ExitStatus)>& on_exit,
                  const std::function<void(pid_t)>& on_stop) {
  // Children that die as fast as they are reaped must not starve the caller. Each of them raises
  // a new SIGCHLD, so it comes back.
  constexpr int kMostAtOnce = 1 << 16;
  for (int reaped = 0; reaped < kMostAtOnce; ++reaped) {
    int status = 0;
    const pid_t pid = waitpid(-1, &status, WNOHANG | __WALL | (on_stop ? WUNTRACED : 0));
    if (pid == 0) break;
    if (pid < 0) return errno != ECHILD;
    if (WIFEXITED(status) || WIFSIGNALED(status)) {
      on_exit(pid, ExitStatus::FromWait(status));
    } else if (on_stop) {
      on_stop(pid);
    }
  }
  return true;
}

}  // namespace rankrun
