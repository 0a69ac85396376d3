#pragma once

#include <string>
#include <string_view>

#include "launcher/options/options.h"

namespace rankrun {

std::string HelpText(Mode mode);
// One flag and its wrapped description. `letter` may be 0.
std::string HelpLine(char letter, std::string_view flag, std::string_view value_name,
                     std::string_view help);

}  // namespace rankrun
