#pragma once

#include <string>

#include "host/process/process.h"

namespace rankrun {

// "python (pid 12) outlasts SIGKILL in state D and holds /dev/nvidia0".
std::string DescribeSurvivor(const Process& process);

}  // namespace rankrun
