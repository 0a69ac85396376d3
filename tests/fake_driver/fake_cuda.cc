// A stand-in for libcuda.so.1, as far as it lists devices. $FAKE_CUDA has a digit for each, in
// CUDA's order: its index in fake_nvml.cc. With $FAKE_CUDA_INTEGRATED they share the machine's
// memory.

#include <cuda.h>

#include <cstdlib>
#include <cstring>

#undef cuDeviceGetUuid

static_assert(CUDA_SUCCESS == 0 && CUDA_ERROR_NO_DEVICE == 100);
static_assert(CU_DEVICE_ATTRIBUTE_INTEGRATED == 18 && sizeof(CUuuid) == 16);

CUresult cuInit(unsigned /*flags*/) {
  return *getenv("FAKE_CUDA") != '\0' ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(std::strlen(getenv("FAKE_CUDA")));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int number) {
  *device = number;
  return CUDA_SUCCESS;
}

extern "C" CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  *uuid = {{static_cast<char>((getenv("FAKE_CUDA")[device] - '0') << 4 | 0xa), 0x1b, 0x2c, 0x3d}};
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED && getenv("FAKE_CUDA_INTEGRATED") != nullptr;
  return CUDA_SUCCESS;
}
