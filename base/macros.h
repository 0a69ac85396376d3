#pragma once

#include <map>
#include <string>

namespace rankrun {

// Replaces $name and ${name} for the given names, and leaves every other $ alone. One more $ in
// front keeps such a name as text.
std::string ExpandMacros(std::string_view text, const std::map<std::string, std::string>& values);

}  // namespace rankrun
