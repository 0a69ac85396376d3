#pragma once

#include "tests/simgpu/cuda/streams.h"

namespace simgpu {

// A kernel takes time, and meets the faults of the job and of its GPU. Few have a `body`.
cudaError_t LaunchKernel(cudaStream_t stream, Work body = {});

}  // namespace simgpu
