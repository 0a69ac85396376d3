#pragma once

#include <string>

#include "base/result.h"
#include "gpucheck/cuda_abi.h"
#include "host/environment.h"

namespace rankrun {

struct CudaLibraries {
  cuda::Runtime cuda{};
  nccl::Library nccl{};
  std::string cuda_path;
  std::string nccl_path;
};

// Loads those that the job's PyTorch would: from its wheels, its conda environment, or the system.
Result<CudaLibraries> LoadCudaLibraries(const std::string& python, const Environment& environment);

}  // namespace rankrun
