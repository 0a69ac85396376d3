#pragma once

#include "tests/simgpu/cuda/streams.h"

// The only kernels that compute: the sum, addition and comparison of a few 64-bit integers. PyTorch
// works out the sizes of pickled objects with them, so Lightning could not start without.
namespace simgpu {

// What a launch of this kernel does to memory. Empty for all other kernels.
Work IntegerWork(const void* kernel, void** arguments);

}  // namespace simgpu
