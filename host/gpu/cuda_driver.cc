#include "host/gpu/cuda_driver.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include "base/sha256.h"

namespace rankrun {

namespace {

// tests/simgpu/abi_check.cc checks these against NVIDIA's cuda.h.
constexpr int kCudaSuccess = 0;
constexpr int kCudaNoDevice = 100;
constexpr int kIntegratedAttribute = 18;

template <typename... Args>
int CallCuda(const char* name, Args... args) {
  static void* const kLibrary = dlopen("libcuda.so.1", RTLD_LAZY);
  void* function = kLibrary != nullptr ? dlsym(kLibrary, name) : nullptr;
  return function != nullptr ? reinterpret_cast<int (*)(Args...)>(function)(args...) : -1;
}

}  // namespace

std::optional<CudaDevices> QueryCudaDriver() {
  const int started = CallCuda("cuInit", 0U);
  if (started == kCudaNoDevice) return CudaDevices();
  int count = 0;
  if (started != kCudaSuccess || CallCuda("cuDeviceGetCount", &count) != kCudaSuccess)
    return std::nullopt;
  CudaDevices devices;
  for (int number = 0; number < count; ++number) {
    int device = 0;
    int integrated = 0;
    char bytes[16] = {};
    CallCuda("cuDeviceGet", &device, number);
    CallCuda("cuDeviceGetUuid", &bytes[0], device);  // of the whole GPU, under MIG too
    CallCuda("cuDeviceGetAttribute", &integrated, kIntegratedAttribute, device);
    const std::string hex = ToHex({bytes, sizeof bytes});
    devices.uuids.push_back(fmt::format("GPU-{}-{}-{}-{}-{}", hex.substr(0, 8), hex.substr(8, 4),
                                        hex.substr(12, 4), hex.substr(16, 4), hex.substr(20)));
    devices.has_unified_memory |= integrated != 0;
  }
  return devices;
}

}  // namespace rankrun
