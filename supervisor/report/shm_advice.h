#pragma once

#include <optional>
#include <string>

#include "host/ipc/object.h"
#include "supervisor/policy/events.h"

namespace rankrun {

// A warning, if /dev/shm is as small as a container's default.
std::optional<std::string> SmallShmWarning(const std::optional<ShmSpace>& space);

// If a rank's death looks like a lack of shared memory, adds whether it was.
void ExplainBusError(const std::optional<ShmSpace>& tightest, event::RankExited& exited);

}  // namespace rankrun
