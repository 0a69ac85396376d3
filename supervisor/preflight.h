#pragma once

#include <string>
#include <vector>

#include "supervisor/policy/events.h"

namespace rankrun {

// For a check that has run out of time. `notes` has the last word of each local rank that still
// runs. The rank to blame is one that is not merely waiting for the others, if there is one.
event::Condemned BlameForSlowPreflight(const std::vector<std::pair<int, std::string>>& notes,
                                       Duration timeout);

}  // namespace rankrun
