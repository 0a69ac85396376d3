#pragma once

namespace rankrun {

// The statuses that are rankrun's own. They are public interface: see docs/formats.md.
inline constexpr int kExitUsage = 2;
inline constexpr int kExitHung = 124;
inline constexpr int kExitLauncherFailed = 125;
inline constexpr int kExitCannotExecute = 126;
inline constexpr int kExitNotFound = 127;
inline constexpr int kExitOutOfMemory = 137;

constexpr int ExitCodeForSignal(int signal) { return 128 + signal; }

}  // namespace rankrun
