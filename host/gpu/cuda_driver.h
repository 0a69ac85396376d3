#pragma once

#include <optional>
#include <string>
#include <vector>

namespace rankrun {

struct CudaDevices {
  std::vector<std::string> uuids;  // in CUDA's order, as NVML writes them
  bool has_unified_memory = false;
};

// What CUDA shows under this process's variables; nothing if it does not work. It makes no context,
// but may block for ever, so only the GPU probe's process calls it.
std::optional<CudaDevices> QueryCudaDriver();

}  // namespace rankrun
