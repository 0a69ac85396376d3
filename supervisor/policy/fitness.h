#pragma once

// A node's verdict on its own hardware. Pure.

#include "supervisor/model/cause.h"
#include "supervisor/model/recovery.h"

namespace rankrun {

// After an attempt that failed; `failure` is this node's own. Each bad GPU among `seats` gives its
// place to a spare, if there is one.
Fitness ReviewHardware(const std::optional<Cause>& failure, const std::vector<Xid>& xids,
                       std::vector<GpuSeat>& seats);
// For the node's admin. Empty if the node can go on.
std::string WhyUnfit(const Fitness& fitness);

}  // namespace rankrun
