#pragma once

// Which GPUs a failure is about.

#include "supervisor/model/snapshot.h"

namespace rankrun {

// Adds the rank's own GPU, and how the node's ranks are spread. `visible` is the job's
// CUDA_VISIBLE_DEVICES, or empty.
void AddGpus(const NodeSnapshot& node, const DriverSample& sample, const std::string& visible,
             FailureFacts& facts);
// Those of the failed rank's GPU are told with it, and may show that it is the hardware.
// The GPUs that this attempt could see, once its processes are gone. `used` are those on which the
// driver has listed any of them.
std::vector<GpuSeat> SeatsOf(const NodeSnapshot& node, std::set<int> used);
void AddXids(const std::vector<Xid>& xids, Cause& cause);

}  // namespace rankrun
