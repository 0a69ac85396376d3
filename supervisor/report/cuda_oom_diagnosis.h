#pragma once

#include <vector>
#include "supervisor/policy/cause.h"
#include "supervisor/policy/detectors/cuda_oom.h"

namespace rankrun {

// The words for a GPU that has run out. `grows` is what the agent has found on the GPU.
std::vector<Detail> Describe(const CudaOom& oom, const CudaOomScene& scene,
                             const std::optional<GrowthCause>& grows);

}  // namespace rankrun
