#pragma once

// Which GPUs a failure is about.

#include "supervisor/model/snapshot.h"

namespace rankrun {

// Adds the rank's own GPU, and how the node's ranks are spread. `visible` is the job's
// CUDA_VISIBLE_DEVICES, or empty.
void AddGpus(const NodeSnapshot& node, const DriverSample& sample, const std::string& visible,
             FailureFacts& facts);
// Those of the failed rank's GPU are told with it, and may show that it is the hardware.
void AddXids(const std::vector<Xid>& xids, Cause& cause);

}  // namespace rankrun
