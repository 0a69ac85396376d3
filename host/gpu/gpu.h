#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/units.h"

namespace rankrun {

// A process as the driver lists it. The pid may be of another PID namespace, or dead.
struct GpuProcess {
  pid_t pid = 0;
  std::optional<Bytes> used;
};

struct Gpu {
  int index = 0;  // NVML's
  std::string uuid;
  std::string model;
  std::string pci_address;   // as sysfs writes it
  std::optional<int> minor;  // the N of /dev/nvidiaN
  std::optional<Bytes> total;
  std::optional<Bytes> used;
  std::vector<std::string> mig_uuids;
  std::vector<GpuProcess> processes;
  std::string listing_problem;   // why `processes` may lack some
  int64_t throttle_reasons = 0;  // those of nvml::kThrottled
  int mhz = 0;                   // of its SMs
};

struct XidEvent {
  int gpu = 0;
  int number = 0;
};

// What the driver said at one moment.
struct GpuSnapshot {
  std::vector<Gpu> gpus;
  std::string problem;         // why there are none
  bool driver_failed = false;  // there is a driver, but it gives no answer
  bool probe_died = false;
  // The GPUs have no memory of their own, and take the machine's, as on GB10 and Jetson.
  bool has_unified_memory = false;
  // What CUDA shows the job, in its order. It is asked only where NVML cannot tell.
  std::optional<std::vector<std::string>> cuda_uuids;
  std::vector<XidEvent> xids;  // since the snapshot before
};

Json ToJson(const GpuSnapshot& snapshot);
GpuSnapshot GpuSnapshotFromJson(const Json& json);

// The GPUs that CUDA shows under this CUDA_VISIBLE_DEVICES, in its order. A MIG instance is
// given as the GPU that it is part of.
std::vector<Gpu> VisibleGpus(const GpuSnapshot& snapshot,
                             const std::optional<std::string>& visible_devices);

}  // namespace rankrun
