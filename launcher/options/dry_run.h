#pragma once

#include <string>

#include "launcher/options/resolve.h"

namespace rankrun {

// The settings with their sources, then each rank's command and the variables that it is given.
std::string DescribeDryRun(const Settings& settings, const ResolvedJob& job);

}  // namespace rankrun
