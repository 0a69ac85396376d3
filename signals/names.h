#pragma once

#include <string>
#include <string_view>

#include "base/result.h"

namespace rankrun {

// "SIGTERM".
std::string SignalName(int signal);
// "SIGUSR1", "usr1" or "10".
Result<int> ParseSignal(std::string_view text);

}  // namespace rankrun
