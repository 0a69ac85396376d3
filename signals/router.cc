#include "signals/router.h"

#include <unistd.h>

#include <csignal>

#include "host/process/process.h"

namespace rankrun {
namespace {

// Wrappers such as `uv run` pass on a Ctrl-C that the terminal has sent us already, and
// `timeout` signals first its child and then its group. Neither is a second Ctrl-C.
constexpr Duration kEcho = 250ms;

}  // namespace

Result<SignalInbox> SignalRouter::OpenInbox(std::set<int> stop_signals) {
  std::set<int> taken = std::move(stop_signals);
  taken.insert({SIGUSR1, SIGUSR2, SIGCONT, SIGTSTP});
  for (const int signal : {SIGHUP, SIGTSTP}) {
    if (IsIgnored(signal)) taken.erase(signal);
  }
  return SignalInbox::Open(taken);
}

SignalRouter::SignalRouter(EventLoop& loop, SignalInbox inbox, std::set<int> stop_signals,
                           Handlers handlers)
    : inbox_(std::move(inbox)),
      stop_signals_(std::move(stop_signals)),
      handlers_(std::move(handlers)),
      watch_(loop, inbox_.fd(), [this] { Poll(); }),
      reap_soon_(loop, handlers_.reap) {}

void SignalRouter::AlsoTakeFrom(EventLoop& loop, int socket_fd) {
  feed_.emplace(loop, socket_fd, [this, socket_fd] {
    char number = 0;
    const ssize_t got = read(socket_fd, &number, 1);
    if (got == 0 || (got < 0 && errno != EAGAIN)) return feed_.reset();
    if (stop_signals_.contains(number)) return Stop({number});
    if (number == SIGUSR1 || number == SIGUSR2) handlers_.notify(number);
  });
}

void SignalRouter::Poll() {
  while (const std::optional<ReceivedSignal> signal = inbox_.Take()) {
    if (signal->number == SIGCHLD) {
      reap_soon_.SetAfter(0s);  // Poll may have been called while a child's news is being handled
    } else if (stop_signals_.contains(signal->number)) {
      Stop(*signal);
    } else if (signal->number == SIGTSTP) {
      Suspend(*signal);
    } else if (signal->number == SIGCONT) {
      Resume();
    } else {
      handlers_.notify(signal->number);
    }
  }
}

void SignalRouter::Stop(const ReceivedSignal& signal) {
  const Instant now = Clock::now();
  if (signal.number == SIGINT) {
    if (!signal.from_terminal && now < echoes_until_) return;
    if (signal.from_terminal || ReadProcess(signal.sender).value_or(Process()).name == "timeout") {
      echoes_until_ = now + kEcho;
    }
  }
  Resume();
  const auto stop = [this, number = signal.number] {
    if (!told_to_stop_at_) told_to_stop_at_ = Clock::now();
    handlers_.stop(number);
  };
  signal.number == SIGINT&& signal.from_terminal && !told_to_stop_at_ ? handlers_.interrupt(stop)
                                                                      : stop();
}

void SignalRouter::Suspend(const ReceivedSignal& signal) {
  if (!paused_at_) {
    paused_at_ = Clock::now();
    handlers_.pause();
  }
  SuspendSelf(signal);
  // PID 1 cannot stop, so its job stays paused until a SIGCONT is read.
  if (getpid() != 1 || signal.from_terminal) Resume();
}

void SignalRouter::Resume() {
  if (paused_at_) handlers_.resume(Clock::now() - *std::exchange(paused_at_, std::nullopt));
}

}  // namespace rankrun
