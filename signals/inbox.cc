#include "signals/inbox.h"

#include <sys/signalfd.h>
#include <unistd.h>

#include <csignal>

namespace rankrun {
namespace {

sigset_t MaskOf(const std::set<int>& signals) {
  sigset_t mask;
  sigemptyset(&mask);
  for (const int signal : signals) sigaddset(&mask, signal);
  return mask;
}

bool IsPending(int signal) {
  sigset_t pending;
  return sigpending(&pending) == 0 && sigismember(&pending, signal) == 1;
}

}  // namespace

Result<SignalInbox> SignalInbox::Open(const std::set<int>& signals) {
  std::signal(SIGCHLD, SIG_DFL);  // if it came ignored, children would leave no status
  sigset_t mask = MaskOf(signals);
  sigaddset(&mask, SIGCHLD);
  Fd fd(signalfd(-1, &mask, SFD_NONBLOCK | SFD_CLOEXEC));
  if (!fd) return FailWithErrno("cannot take signals");
  sigaddset(&mask, SIGPIPE);
  sigaddset(&mask, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &mask, nullptr);
  return SignalInbox(std::move(fd));
}

std::optional<ReceivedSignal> SignalInbox::Take() {
  signalfd_siginfo info{};
  if (read(fd_.get(), &info, sizeof info) != sizeof info) return std::nullopt;
  return ReceivedSignal{.number = static_cast<int>(info.ssi_signo),
                        .sender = static_cast<pid_t>(info.ssi_pid),
                        .from_terminal = info.ssi_code == SI_KERNEL};
}

bool IsIgnored(int signal) {
  struct sigaction action {};
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

bool TakePending(int signal) {
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  const timespec at_once{};
  return sigtimedwait(&only, nullptr, &at_once) == signal;
}

void SuspendSelf(const ReceivedSignal& request) {
  if (IsPending(SIGCONT)) return;  // continued already; raising a stop would discard that
  const sigset_t mask = MaskOf({SIGTSTP});
  raise(SIGTSTP);
  pthread_sigmask(SIG_UNBLOCK, &mask, nullptr);
  pthread_sigmask(SIG_BLOCK, &mask, nullptr);
  // The kernel drops SIGTSTP where no shell is there to continue the process. That is right for a
  // key press, but a program that sent it can send SIGCONT too.
  if (!IsPending(SIGCONT) && !request.from_terminal) raise(SIGSTOP);
}

}  // namespace rankrun
