#pragma once

// Who has the GPUs' memory before the job's ranks take it, and after they have gone.

#include <map>
#include <optional>
#include <vector>

#include "supervisor/policy/detectors/samples.h"

namespace rankrun {

// With the memory in use that is surely someone else's. A sample that came late may have some of
// the ranks' own under no pid.
std::map<int, Bytes> FindBusyGpus(const DriverSample& at_start, Duration answer_took);

struct HeldGpuMemory {
  int gpu = 0;
  pid_t pid = 0;
  std::optional<Bytes> used;
};

struct ReleaseState {
  bool keeps_waiting = false;
  std::vector<HeldGpuMemory> held;    // for dead processes of the job
  std::map<int, Bytes> unattributed;  // by GPU, beyond what there was at the start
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
