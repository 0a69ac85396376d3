// Compiles only if gpucheck/cuda_abi.h agrees with NVIDIA's headers.

#include <cuda_runtime_api.h>

#include <type_traits>

#include "gpucheck/cuda_abi.h"

namespace {

using namespace rankrun;

template <typename Ours, typename Theirs>
constexpr bool kPassedAlike =
    sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> ==
                                          std::is_pointer_v<Theirs>&& std::is_class_v<Ours> ==
                                          std::is_class_v<Theirs>;

template <typename Result, typename... Ours, typename TheirResult, typename... Theirs>
constexpr bool CalledAlike(Result (*)(Ours...), TheirResult (*)(Theirs...)) {
  return kPassedAlike<Result, TheirResult> && (kPassedAlike<Ours, Theirs> && ...);
}

#define CHECK(library, function) \
  static_assert(CalledAlike(library().function, static_cast<decltype(&(function))>(nullptr)))

CHECK(cuda::Runtime, cudaRuntimeGetVersion);
CHECK(cuda::Runtime, cudaGetErrorString);
CHECK(cuda::Runtime, cudaGetDeviceCount);
CHECK(cuda::Runtime, cudaDeviceGetPCIBusId);
CHECK(cuda::Runtime, cudaDeviceGetAttribute);
CHECK(cuda::Runtime, cudaSetDevice);
CHECK(cuda::Runtime, cudaMemGetInfo);
CHECK(cuda::Runtime, cudaMalloc);
CHECK(cuda::Runtime, cudaMallocHost);
CHECK(cuda::Runtime, cudaFree);
CHECK(cuda::Runtime, cudaFreeHost);
CHECK(cuda::Runtime, cudaMemcpy);
CHECK(cuda::Runtime, cudaDeviceSynchronize);
}  // namespace

// Only now, as it brings C++ overloads of the functions above.
#include <nccl.h>

namespace {

CHECK(nccl::Library, ncclGetErrorString);
CHECK(nccl::Library, ncclGetUniqueId);
CHECK(nccl::Library, ncclCommInitRank);
CHECK(nccl::Library, ncclCommDestroy);
CHECK(nccl::Library, ncclAllReduce);

static_assert(cuda::kSuccess == cudaSuccess &&
              cuda::kInsufficientDriver == cudaErrorInsufficientDriver);
static_assert(cuda::kHostToDevice == cudaMemcpyHostToDevice &&
              cuda::kDeviceToHost == cudaMemcpyDeviceToHost);
static_assert(cuda::kIsIntegrated == cudaDevAttrIntegrated);
static_assert(nccl::kSuccess == ncclSuccess && nccl::kRemoteError == ncclRemoteError);
static_assert(nccl::kUint32 == ncclUint32 && nccl::kSum == ncclSum);

}  // namespace
