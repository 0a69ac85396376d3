#pragma once

#include <string>
#include <vector>

#include "base/result.h"
#include "base/units.h"
#include "host/environment.h"

namespace rankrun {

// Runs a short command and gives its stdout, up to 16 MiB. It waits, so it is for when no job is
// being supervised. A failure has the last line of its stderr.
Result<std::string> OutputOf(const std::vector<std::string>& argv, const Environment& environment,
                             Duration patience);

}  // namespace rankrun
