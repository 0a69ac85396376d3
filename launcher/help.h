#pragma once

#include <string>

#include "launcher/options.h"

namespace rankrun {

std::string HelpText(Mode mode);

}  // namespace rankrun
