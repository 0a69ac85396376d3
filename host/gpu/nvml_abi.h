#pragma once

// The little of NVML's binary interface that rankrun uses, so that building needs no CUDA.
// tests/simgpu/abi_check.cc checks these against NVIDIA's nvml.h.

#include <cstdint>

namespace rankrun::nvml {

using Device = void*;

inline constexpr int kSuccess = 0;
inline constexpr int kNotSupported = 3;
inline constexpr int kNoPermission = 4;
inline constexpr int kInsufficientSize = 7;
inline constexpr int kDriverNotLoaded = 9;
inline constexpr int kFunctionNotFound = 13;
inline constexpr int kGpuLost = 15;
inline constexpr int kVersionMismatch = 18;

inline constexpr uint64_t kValueNotAvailable = ~uint64_t{0};
inline constexpr unsigned kUuidSize = 96;
inline constexpr unsigned kNameSize = 96;

inline constexpr int kSmClock = 1;
// Of the reasons for a low clock, those that are no one's choice.
inline constexpr int64_t kThrottledByPower = 0x4 | 0x80;
inline constexpr int64_t kThrottledByHeat = 0x20 | 0x40;
inline constexpr int64_t kThrottled = kThrottledByPower | kThrottledByHeat | 0x8;

struct Memory {
  uint64_t total;
  uint64_t free;
  uint64_t used;
};

struct PciInfo {
  char legacy_bus_id[16];
  uint32_t domain;
  uint32_t bus;
  uint32_t device;
  uint32_t device_id;
  uint32_t subsystem_id;
  char bus_id[32];
};

inline constexpr uint64_t kXidEvents = 8;

struct Event {
  Device device;
  uint64_t type;
  uint64_t data;
  uint32_t gpu_instance;
  uint32_t compute_instance;
};

// Every version of the process record starts like this; they differ in length.
struct ProcessHead {
  uint32_t pid;
  uint64_t used;
};
inline constexpr unsigned kProcessSizeV1 = 16;
inline constexpr unsigned kProcessSizeV2 = 24;

}  // namespace rankrun::nvml
