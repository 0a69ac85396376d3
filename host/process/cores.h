#pragma once

#include <optional>

#include "base/units.h"
#include "host/process/numa.h"

namespace rankrun {

// The tightest limit of this process's cgroups, in cores. `root` is for tests.
std::optional<double> ReadCpuQuota(const std::string& root = "");

// Running totals, in the kernel's ticks. gVisor counts none.
struct CpuTicks {
  int64_t idle = 0;
  int64_t all = 0;
};
CpuTicks ReadCpuTicks(const CpuSet& cpus, const std::string& root = "");

}  // namespace rankrun
