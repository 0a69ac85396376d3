#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>

#include "tests/simgpu/node.h"

#define SIMGPU_TRY(call) \
  if (const cudaError_t failure = (call); failure != cudaSuccess) return simgpu::Fail(failure)

// What a process has of CUDA: the GPUs that it sees, its contexts on them, and its errors.
namespace simgpu {

// Never destroyed, because PyTorch's threads and destructors call CUDA during exit.
template <typename T>
T& Lasting() {
  static T& value = *new T;
  return value;
}

// It is detached, and takes none of the job's signals.
void StartThread(const char* name, std::function<void()> body);

// Fails in a child that was forked after its parent had started CUDA.
cudaError_t StartCuda();
// NVML's indices, in CUDA's order.
const std::vector<int>& VisibleGpus();
int& CurrentDevice();
int CurrentGpu();

// Makes the current device's context, if there is none.
cudaError_t UseContext();
bool HasContext(int gpu);
// Takes memory of a GPU that has a context, or gives it back if `bytes` is negative.
cudaError_t Charge(int gpu, int64_t bytes);

// Keeps the error for cudaGetLastError.
cudaError_t Fail(cudaError_t error);
// From now on, every call of this process fails. The first that does prints `printed`.
void Poison(cudaError_t error, const std::string& printed);
bool IsPoisoned();
cudaError_t StickyError();

}  // namespace simgpu
