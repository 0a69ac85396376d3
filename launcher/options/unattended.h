#pragma once

#include "launcher/options/settings.h"

namespace rankrun {

inline constexpr const char* kFromUnattended = "--unattended";

// Gives each option that --unattended stands for its value, unless the user has, or it cannot work.
Status ApplyUnattendedDefaults(Settings& settings);

}  // namespace rankrun
