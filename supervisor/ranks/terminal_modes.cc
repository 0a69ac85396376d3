#include "supervisor/ranks/terminal_modes.h"

#include <unistd.h>

namespace rankrun {

namespace {

// Otherwise the modes are the shell's, or those of a pager that reads our output.
bool OwnsTerminal() {
  const pid_t foreground = tcgetpgrp(STDIN_FILENO);
  return isatty(STDIN_FILENO) == 1 && isatty(STDOUT_FILENO) == 1 &&
         (foreground < 0 || foreground == getpgrp());
}

}  // namespace

TerminalModes::TerminalModes() {
  if (termios modes{}; OwnsTerminal() && tcgetattr(STDIN_FILENO, &modes) == 0) at_start_ = modes;
}

void TerminalModes::Restore() const {
  if (at_start_ && OwnsTerminal()) tcsetattr(STDIN_FILENO, TCSANOW, &*at_start_);
}

}  // namespace rankrun
