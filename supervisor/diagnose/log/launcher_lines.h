#pragma once

// What launchers, Slurm and shells print when a process or the job ends.

#include <csignal>

#include "supervisor/diagnose/log/log_run.h"

namespace rankrun {

// For a line of Mark::kOtherExit, or the last line of a launcher's own traceback.
std::optional<LoggedExit> ExitIn(std::string_view text);
std::optional<LogStop> StopIn(std::string_view text);
// Python's -9 and a shell's 137 both mean SIGKILL.
ExitStatus StatusOfCode(int code);

}  // namespace rankrun
