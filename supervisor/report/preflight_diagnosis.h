#pragma once

#include <map>

#include "supervisor/policy/events.h"

namespace rankrun {

// For a check that has run out of time. `notes` has the last note of each local rank that still
// runs. The rank to blame is one that is not merely waiting for the others, if there is one.
event::KillRequested BlameForSlowPreflight(const std::map<int, Evidence>& notes, Duration timeout);

}  // namespace rankrun
