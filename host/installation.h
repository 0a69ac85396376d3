#pragma once

#include <optional>
#include <string>

#include "base/result.h"
#include "host/environment.h"

namespace rankrun {

// Not through links: one in an environment's bin counts as an installation there.
std::string PathAsInvoked();

// A file that rankrun loads into ranks, in lib/rankrun of its installation or build tree.
std::optional<std::string> FindSupportFile(const std::string& name);

struct Interpreter {
  std::string name;    // as found or given: argv[0] of a rank
  std::string source;  // for --dry-run
};

// PYTHON_EXEC, else the Python of the environment rankrun is installed in, else that on PATH.
Result<Interpreter> FindPython(const Environment& environment);

// The last line that this code prints in the job's Python. It waits, for up to 5 minutes.
Result<std::string> AskPython(const std::string& code, const Environment& environment);

}  // namespace rankrun
