// Compiles only if what rankrun assumes of NVML, CUDA and NCCL agrees with NVIDIA's headers.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nvml.h>

#include <cstddef>
#include <type_traits>

#include "gpucheck/cuda_abi.h"
#include "host/gpu/nvml_abi.h"

namespace {

using namespace rankrun;

static_assert(nvml::kSuccess == NVML_SUCCESS && nvml::kNotSupported == NVML_ERROR_NOT_SUPPORTED);
static_assert(nvml::kNoPermission == NVML_ERROR_NO_PERMISSION);
static_assert(nvml::kInsufficientSize == NVML_ERROR_INSUFFICIENT_SIZE);
static_assert(nvml::kDriverNotLoaded == NVML_ERROR_DRIVER_NOT_LOADED);
static_assert(nvml::kFunctionNotFound == NVML_ERROR_FUNCTION_NOT_FOUND);
static_assert(nvml::kGpuLost == NVML_ERROR_GPU_IS_LOST);
static_assert(nvml::kVersionMismatch == NVML_ERROR_LIB_RM_VERSION_MISMATCH);
static_assert(nvml::kValueNotAvailable == static_cast<uint64_t>(NVML_VALUE_NOT_AVAILABLE));
static_assert(nvml::kUuidSize == NVML_DEVICE_UUID_V2_BUFFER_SIZE);
static_assert(nvml::kNameSize == NVML_DEVICE_NAME_V2_BUFFER_SIZE);
static_assert(sizeof(nvml::Memory) == sizeof(nvmlMemory_t));
static_assert(offsetof(nvml::Memory, used) == offsetof(nvmlMemory_t, used));
static_assert(sizeof(nvml::PciInfo) == sizeof(nvmlPciInfo_t));
static_assert(offsetof(nvml::PciInfo, bus) == offsetof(nvmlPciInfo_t, bus));
static_assert(nvml::kProcessSizeV1 == sizeof(nvmlProcessInfo_v1_t));
static_assert(nvml::kProcessSizeV2 == sizeof(nvmlProcessInfo_v2_t));
static_assert(nvml::kProcessSizeV2 == sizeof(nvmlProcessInfo_t));
static_assert(offsetof(nvml::ProcessHead, used) == offsetof(nvmlProcessInfo_t, usedGpuMemory));

static_assert(nvml::kSmClock == NVML_CLOCK_SM);
static_assert(nvml::kThrottledByHeat ==
              (nvmlClocksEventReasonSwThermalSlowdown | nvmlClocksThrottleReasonHwThermalSlowdown));
static_assert(nvml::kThrottledByPower ==
              (nvmlClocksEventReasonSwPowerCap | nvmlClocksThrottleReasonHwPowerBrakeSlowdown));

static_assert(nvml::kXidEvents == nvmlEventTypeXidCriticalError);
static_assert(sizeof(nvml::Event) == sizeof(nvmlEventData_t));
static_assert(offsetof(nvml::Event, data) == offsetof(nvmlEventData_t, eventData));

// As host/gpu/cuda_driver.cc has them.
static_assert(CUDA_SUCCESS == 0 && CUDA_ERROR_NO_DEVICE == 100);
static_assert(CU_DEVICE_ATTRIBUTE_INTEGRATED == 18 && sizeof(CUuuid) == 16);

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
CHECK(nccl::Library, ncclGetLastError);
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
