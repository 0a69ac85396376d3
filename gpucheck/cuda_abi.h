#pragma once

#include <cstddef>

// The little of the CUDA runtime's and NCCL's binary interfaces that gpucheck uses, so that
// building needs neither. tests/simgpu/abi_check.cc checks these against NVIDIA's headers.
namespace rankrun::cuda {

inline constexpr int kSuccess = 0;
inline constexpr int kInsufficientDriver = 35;
inline constexpr int kHostToDevice = 1;
inline constexpr int kDeviceToHost = 2;
inline constexpr int kIsIntegrated = 18;  // an attribute

struct Runtime {
  int (*cudaRuntimeGetVersion)(int* version);
  const char* (*cudaGetErrorString)(int code);
  int (*cudaGetDeviceCount)(int* count);
  int (*cudaDeviceGetPCIBusId)(char* text, int length, int device);
  int (*cudaDeviceGetAttribute)(int* value, int attribute, int device);
  int (*cudaSetDevice)(int device);
  int (*cudaMemGetInfo)(size_t* free, size_t* total);
  int (*cudaMalloc)(void** memory, size_t size);
  int (*cudaMallocHost)(void** memory, size_t size);
  int (*cudaFree)(void* memory);
  int (*cudaFreeHost)(void* memory);
  int (*cudaMemcpy)(void* to, const void* from, size_t size, int direction);
  int (*cudaDeviceSynchronize)();
};

}  // namespace rankrun::cuda

namespace rankrun::nccl {

inline constexpr int kSuccess = 0;
inline constexpr int kRemoteError = 6;
inline constexpr int kUint32 = 3;
inline constexpr int kSum = 0;

struct UniqueId {
  char bytes[128];
};

struct Library {
  const char* (*ncclGetErrorString)(int code);
  const char* (*ncclGetLastError)(void* communicator);
  int (*ncclGetUniqueId)(UniqueId* id);
  int (*ncclCommInitRank)(void** communicator, int ranks, UniqueId id, int rank);
  int (*ncclCommDestroy)(void* communicator);
  int (*ncclAllReduce)(const void* input, void* output, size_t count, int type, int operation,
                       void* communicator, void* stream);
};

}  // namespace rankrun::nccl
