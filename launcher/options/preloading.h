#pragma once

#include "launcher/options/settings.h"

namespace rankrun {

struct PreloadablePython {
  int words = 2;          // of the command, before its script
  std::string of_script;  // from the #! line of a command that has none
};

// Nothing unless the command is a Python that runs a script or module.
std::optional<PreloadablePython> FindPreloadablePython(const Settings& settings);

}  // namespace rankrun
