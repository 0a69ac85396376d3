#pragma once

#include <string>

namespace rankrun {

// The man page, in roff.
std::string ManualPage();

}  // namespace rankrun
