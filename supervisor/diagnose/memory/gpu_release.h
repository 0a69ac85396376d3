#pragma once

// Who has the GPUs' memory before the job's ranks take it, and after they have gone.

#include "supervisor/model/gpu.h"

namespace rankrun {

// With the memory in use that is surely someone else's. A sample that came late may have some of
// the ranks' own under no pid.
std::vector<BusyGpu> FindBusyGpus(const DriverSample& at_start);

struct ReleaseState {
  bool keeps_waiting = false;
  std::vector<HeldGpuMemory> held;
  UnattributedGpuMemory unattributed;
};

// A wait for the driver to release the memory of processes that have ended.
struct ReleaseWait {
  Instant began;
  Instant give_up_at;
  // Then it also waits a little for memory that the driver attributes to nobody.
  bool before_restart = false;

  ReleaseState Judge(const DriverSample& sample, const DriverSample& at_start) const;
};

}  // namespace rankrun
