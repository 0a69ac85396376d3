// Listing, describing and choosing devices, through the runtime and through the driver.

#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "tests/simgpu/cuda/context.h"

namespace simgpu {
namespace {

cudaError_t CheckDevice(int device) {
  SIMGPU_TRY(StartCuda());
  return device >= 0 && device < std::ssize(VisibleGpus()) ? cudaSuccess : cudaErrorInvalidDevice;
}

// An A100's, from the table of compute capabilities in the CUDA programming guide.
cudaDeviceProp Describe(int gpu) {
  Node node = ReadNode();
  cudaDeviceProp is{};
  ModelOf(node.gpus[gpu]).copy(is.name, sizeof is.name - 1);
  std::memcpy(is.uuid.bytes, UuidOf(gpu).data(), sizeof is.uuid);
  is.pciBusID = kFirstPciBus + gpu;
  is.totalGlobalMem = node.gpus[gpu].total;
  is.integrated = node.quirks["integrated"];
  is.major = 8;
  is.warpSize = 32;
  is.multiProcessorCount = 108;
  is.l2CacheSize = 40 * kMiB;
  is.maxThreadsPerBlock = is.maxThreadsDim[0] = is.maxThreadsDim[1] = 1024;
  is.maxThreadsDim[2] = 64;
  is.maxGridSize[0] = INT32_MAX;
  is.maxGridSize[1] = is.maxGridSize[2] = UINT16_MAX;
  is.maxThreadsPerMultiProcessor = 2048;
  is.maxBlocksPerMultiProcessor = 32;
  is.regsPerBlock = is.regsPerMultiprocessor = 64 << 10;
  is.sharedMemPerBlock = 48 << 10;
  is.sharedMemPerBlockOptin = 163 << 10;
  is.sharedMemPerMultiprocessor = 164 << 10;
  is.memoryPoolsSupported = 1;
  return is;
}

int AttributeOf(const cudaDeviceProp& is, cudaDeviceAttr attribute) {
  const std::pair<cudaDeviceAttr, size_t> known[] = {
      {cudaDevAttrIntegrated, is.integrated},
      {cudaDevAttrComputeCapabilityMajor, is.major},
      {cudaDevAttrWarpSize, is.warpSize},
      {cudaDevAttrMultiProcessorCount, is.multiProcessorCount},
      {cudaDevAttrMaxThreadsPerBlock, is.maxThreadsPerBlock},
      {cudaDevAttrMaxGridDimX, is.maxGridSize[0]},
      {cudaDevAttrMaxRegistersPerBlock, is.regsPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlock, is.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, is.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, is.sharedMemPerMultiprocessor},
      {cudaDevAttrMemoryPoolsSupported, is.memoryPoolsSupported}};
  for (const auto& [which, value] : known) {
    if (which == attribute) return static_cast<int>(value);
  }
  return 0;
}

CUresult NotSimulated() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace
}  // namespace simgpu

using namespace simgpu;

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  SIMGPU_TRY(StartCuda());
  *count = static_cast<int>(VisibleGpus().size());
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = CurrentDevice();
  return Fail(StartCuda());
}

cudaError_t cudaSetDevice(int device) {
  SIMGPU_TRY(CheckDevice(device));
  CurrentDevice() = device;
  // Before CUDA 12, the context is made only when it is needed.
  static const bool kIsLazy = dlopen("libcudart.so.11.0", RTLD_LAZY | RTLD_NOLOAD) != nullptr;
  return kIsLazy || HasContext(CurrentGpu()) ? cudaSuccess : Fail(UseContext());
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  SIMGPU_TRY(CheckDevice(device));
  *properties = Describe(VisibleGpus()[device]);
  return cudaSuccess;
}

// CUDA 11's record ends where CUDA 12's new fields begin.
cudaError_t GetPropertiesOfCuda11(void* properties, int device) asm("cudaGetDeviceProperties");
cudaError_t GetPropertiesOfCuda11(void* properties, int device) {
  cudaDeviceProp all{};
  SIMGPU_TRY(cudaGetDeviceProperties(&all, device));
  std::memcpy(properties, &all, offsetof(cudaDeviceProp, hostRegisterSupported));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  SIMGPU_TRY(CheckDevice(device));
  thread_local std::map<int, cudaDeviceProp> described;  // some launches ask each time
  if (!described.contains(device)) described[device] = Describe(VisibleGpus()[device]);
  *value = AttributeOf(described[device], attribute);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* address, int length, int device) {
  SIMGPU_TRY(CheckDevice(device));
  snprintf(address, length, "0000:%02X:00.0", kFirstPciBus + VisibleGpus()[device]);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  // PyTorch looks up many more than it calls.
  if (*function == nullptr) *function = reinterpret_cast<void*>(NotSimulated);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// The driver and the runtime number their errors and attributes alike.
CUresult cuInit(unsigned /*flags*/) { return static_cast<CUresult>(StartCuda()); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  for (const char* name : {"libcudart.so.12", "libcudart.so.11.0"}) {
    if (void* runtime = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) {
      *text = reinterpret_cast<decltype(&cudaGetErrorString)>(dlsym(runtime, "cudaGetErrorString"))(
          static_cast<cudaError_t>(error));
      return CUDA_SUCCESS;
    }
  }
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int* count) { return static_cast<CUresult>(cudaGetDeviceCount(count)); }

CUresult cuDeviceGet(CUdevice* device, int number) {
  *device = number;
  return static_cast<CUresult>(CheckDevice(number));
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  *uuid = Describe(VisibleGpus().at(device)).uuid;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return static_cast<CUresult>(
      cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), device));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = HasContext(CurrentGpu()) ? reinterpret_cast<CUcontext>(&CurrentDevice()) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = HasContext(VisibleGpus().at(device)) ? 1 : 0;
  return CUDA_SUCCESS;
}
