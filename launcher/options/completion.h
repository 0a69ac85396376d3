#pragma once

#include <string>
#include <string_view>

#include "base/result.h"

namespace rankrun {

// A script that teaches bash, zsh or tcsh the options.
Result<std::string> CompletionScript(std::string_view shell);

}  // namespace rankrun
