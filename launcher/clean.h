#pragma once

#include <string>
#include <vector>

namespace rankrun {

// `rankrun clean`, given the arguments after that word. Returns the exit status.
int RunClean(const std::vector<std::string>& arguments);

}  // namespace rankrun
