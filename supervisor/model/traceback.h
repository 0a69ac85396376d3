#pragma once

// Reads Python's tracebacks, and faulthandler's dumps of a crash.

#include <string>
#include <string_view>

namespace rankrun {

inline constexpr std::string_view kCrashMark = "Fatal Python error: ";

// "train.py:41", for the user's innermost frame. Empty if it has no frames.
std::string PlaceIn(std::string_view traceback);
// The first line of its last exception, or a crash and its place, or else its last line.
std::string ErrorLineOf(std::string_view traceback);

}  // namespace rankrun
