#pragma once

#include <string>
#include <vector>

#include "host/ipc/journal.h"

namespace rankrun {

// If the journal has gaps: a line that says why, and names the unused objects that were made since
// `began` (Unix time) and may be the job's. Nothing proves that they are, so they stay.
std::optional<std::string> DescribeUnrecorded(Journal& journal, double began,
                                              const std::vector<std::string>& keep_patterns);

}  // namespace rankrun
