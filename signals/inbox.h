#pragma once

#include <sys/types.h>

#include <optional>
#include <set>

#include "base/fd.h"

namespace rankrun {

struct ReceivedSignal {
  int number = 0;
  pid_t sender = 0;
  bool from_terminal = false;
};

// Turns signals into something to read. They stay blocked for the rest of the process's life,
// so open it before starting any thread.
class SignalInbox {
 public:
  // SIGCHLD is always taken. SIGPIPE and SIGXFSZ are blocked, so that writes fail instead.
  static Result<SignalInbox> Open(const std::set<int>& signals);

  int fd() const { return fd_.get(); }
  std::optional<ReceivedSignal> Take();

 private:
  explicit SignalInbox(Fd fd) : fd_(std::move(fd)) {}

  Fd fd_;
};

// Whether this process was started with the signal ignored, as nohup does with SIGHUP.
bool IsIgnored(int signal);

// Whether a signal that is blocked has come since the last call.
bool TakePending(int signal);

// Stops this process for the SIGTSTP that it took, and returns once it is continued. SIGCONT
// must be blocked.
void SuspendSelf(const ReceivedSignal& request);

}  // namespace rankrun
