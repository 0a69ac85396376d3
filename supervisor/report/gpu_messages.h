#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "supervisor/policy/detectors/gpu_release.h"
#include "supervisor/policy/detectors/vram.h"

namespace rankrun {

// "Xid 79 on GPU 3 of node7: it has fallen off the bus".
// Nothing for the one that every kill causes.
std::optional<std::string> DescribeXid(int xid, int gpu, const std::string& host);
std::string Describe(const VramUnenforced& unenforced);
// `largest` names the largest of the GPU's users, if it has any.
std::string DescribeBusyGpu(const GpuSample& gpu, Bytes used, const std::string& largest);
// `holders` have /dev/nvidiaN open, where N is `minor`.
std::string Describe(const HeldGpuMemory& held, int minor, const std::vector<std::string>& holders);
std::string DescribeUnattributed(const std::map<int, Bytes>& by_gpu);

}  // namespace rankrun
