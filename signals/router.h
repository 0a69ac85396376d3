#pragma once

#include <functional>
#include <optional>
#include <set>

#include "base/event_loop.h"
#include "signals/inbox.h"

namespace rankrun {

// Gives each signal that the launcher takes its meaning for the job.
class SignalRouter {
 public:
  struct Handlers {
    std::function<void(int)> stop;
    // Ctrl-C at the terminal, which stops the job only if this calls back, then or later.
    std::function<void(const std::function<void()>& stop)> interrupt;
    std::function<void(int)> notify;  // SIGUSR1 and SIGUSR2, unless they are stop signals
    std::function<void()> pause;
    std::function<void(Duration paused)> resume;
    std::function<void()> reap;
  };

  // Open it before starting any thread. A SIGHUP or SIGTSTP that came ignored stays ignored.
  static Result<SignalInbox> OpenInbox(std::set<int> stop_signals);
  SignalRouter(EventLoop& loop, SignalInbox inbox, std::set<int> stop_signals, Handlers handlers);

  // Takes each byte that comes on this socket as that signal.
  void AlsoTakeFrom(EventLoop& loop, int socket_fd);
  // Handles the signals that have arrived, without waiting for the loop to come round.
  void Poll();
  const std::optional<Instant>& told_to_stop_at() const { return told_to_stop_at_; }

 private:
  void Stop(const ReceivedSignal& signal);
  void Suspend(const ReceivedSignal& signal);
  void Resume();

  SignalInbox inbox_;
  std::set<int> stop_signals_;
  Handlers handlers_;
  FdWatcher watch_;
  std::optional<FdWatcher> feed_;
  Timer reap_soon_;
  Instant echoes_until_;
  std::optional<Instant> told_to_stop_at_;
  std::optional<Instant> paused_at_;
};

}  // namespace rankrun
