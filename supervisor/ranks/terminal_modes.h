#pragma once

#include <termios.h>

#include <optional>

namespace rankrun {

// A rank that is killed at a prompt leaves the terminal without its echo.
// This notes how the terminal was at the start.
class TerminalModes {
 public:
  TerminalModes();

  void Restore() const;

 private:
  std::optional<termios> at_start_;
};

}  // namespace rankrun
