#pragma once

#include <sys/types.h>

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace rankrun {

using CpuSet = std::set<int>;

enum class NumaBinding { kNode, kSocket, kExclusive, kCoreComplex };

// The kernel's list form, "0-3,8".
CpuSet ParseCpuList(std::string_view text);

// Of a process, or with 0 of the caller.
CpuSet AllowedCpus(pid_t pid = 0);
// Binds a process, or with 0 the caller, and the children that it starts later.
void BindToCpus(pid_t pid, const CpuSet& cpus);

// The CPUs, out of `allowed`, for the rank that uses GPU number `gpu` of `gpu_addresses`.
Result<CpuSet> CpusNearGpu(NumaBinding binding, const std::vector<std::string>& gpu_addresses,
                           size_t gpu, const CpuSet& allowed, const std::string& sysfs = "/sys");

}  // namespace rankrun
