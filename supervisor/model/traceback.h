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
// Ranks and attempts differ in the sizes, devices and addresses that their messages have.
std::string WithoutNumbers(std::string_view error);

}  // namespace rankrun
