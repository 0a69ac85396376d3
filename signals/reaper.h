#pragma once

#include <sys/types.h>

#include <functional>

namespace rankrun {

// How a process ended.
struct ExitStatus {
  int code = 0;
  int signal = 0;  // not 0 if a signal ended it

  static ExitStatus FromWait(int wait_status);

  bool ok() const { return code == 0 && signal == 0; }
  // As a shell reports it.
  int shell_code() const;
};

// From now on orphans below this process become its children.
void BecomeSubreaper();

// Reaps every child that has ended, as SIGCHLDs merge. Returns whether any child is left: only
// this proves a tree empty. `on_stop`, if given, hears of children that were stopped.
bool ReapChildren(const std::function<void(pid_t, ExitStatus)>& on_exit,
                  const std::function<void(pid_t)>& on_stop = {});

}  // namespace rankrun
