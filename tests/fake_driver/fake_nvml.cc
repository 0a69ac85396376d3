// A stand-in for libnvidia-ml.so.1. Each call reads the files in $FAKE_NVML, a line per fact:
//   gpu TOTAL_MIB MINOR             one more GPU; -1 for either is not supported
//   process GPU PID MIB LIST LIFE   MIB -1 is "not available"; LIST is compute, graphics or mps;
//                                   it is listed while the process LIFE lives, or always if 0
//   used GPU MIB                    memory that belongs to no listed process
//   init CODE | list CODE           what those calls return
//   hang init | hang list           those calls never return
//   stride BYTES                    the size of the records that are written
//   grow COUNT                      so many more entries are claimed than there is room for, once
//   xid GPU*1000+NUMBER             an error event, given once
//   throttled GPU*1000+REASONS      why its clock is low
//   mig                             processes are listed only by a GPU's one instance

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <unistd.h>

#include <cstddef>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "host/gpu/nvml_abi.h"

namespace {

namespace ours = rankrun::nvml;
static_assert(ours::kSuccess == NVML_SUCCESS && ours::kNotSupported == NVML_ERROR_NOT_SUPPORTED);
static_assert(ours::kNoPermission == NVML_ERROR_NO_PERMISSION);
static_assert(ours::kInsufficientSize == NVML_ERROR_INSUFFICIENT_SIZE);
static_assert(ours::kDriverNotLoaded == NVML_ERROR_DRIVER_NOT_LOADED);
static_assert(ours::kFunctionNotFound == NVML_ERROR_FUNCTION_NOT_FOUND);
static_assert(ours::kGpuLost == NVML_ERROR_GPU_IS_LOST);
static_assert(ours::kVersionMismatch == NVML_ERROR_LIB_RM_VERSION_MISMATCH);
static_assert(ours::kValueNotAvailable == static_cast<uint64_t>(NVML_VALUE_NOT_AVAILABLE));
static_assert(ours::kUuidSize == NVML_DEVICE_UUID_V2_BUFFER_SIZE);
static_assert(ours::kNameSize == NVML_DEVICE_NAME_V2_BUFFER_SIZE);
static_assert(sizeof(ours::Memory) == sizeof(nvmlMemory_t));
static_assert(offsetof(ours::Memory, used) == offsetof(nvmlMemory_t, used));
static_assert(sizeof(ours::PciInfo) == sizeof(nvmlPciInfo_t));
static_assert(offsetof(ours::PciInfo, bus) == offsetof(nvmlPciInfo_t, bus));
static_assert(ours::kProcessSizeV1 == sizeof(nvmlProcessInfo_v1_t));
static_assert(ours::kProcessSizeV2 == sizeof(nvmlProcessInfo_v2_t));
static_assert(ours::kProcessSizeV2 == sizeof(nvmlProcessInfo_t));
static_assert(offsetof(ours::ProcessHead, used) == offsetof(nvmlProcessInfo_t, usedGpuMemory));

static_assert(ours::kThrottledByHeat ==
              (nvmlClocksEventReasonSwThermalSlowdown | nvmlClocksThrottleReasonHwThermalSlowdown));
static_assert(ours::kThrottledByPower ==
              (nvmlClocksEventReasonSwPowerCap | nvmlClocksThrottleReasonHwPowerBrakeSlowdown));

static_assert(ours::kXidEvents == nvmlEventTypeXidCriticalError);
static_assert(sizeof(ours::Event) == sizeof(nvmlEventData_t));
static_assert(offsetof(ours::Event, data) == offsetof(nvmlEventData_t, eventData));

constexpr int kMiBShift = 20;
constexpr int kInstance = 64;  // handles from here on are MIG instances
char handles[2 * kInstance];

struct Use {
  int gpu = 0;
  unsigned pid = 0;
  long long mib = 0;
  std::string list;
};

struct World {
  std::vector<std::pair<long long, int>> gpus;
  std::vector<Use> uses;
  std::map<std::string, int> facts;
};

bool Lives(int pid) {
  std::string stat;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), stat);
  return !stat.empty() && stat.find(") Z") == std::string::npos;
}

World Read() {
  World world;
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator(getenv("FAKE_NVML"), ignored)) {
    std::ifstream in(file.path());
    for (std::string word; in >> word;) {
      Use use;
      if (int number = 0; word == "gpu" && in >> use.mib >> number) {
        world.gpus.emplace_back(use.mib, number);
      } else if (word == "process" && in >> use.gpu >> use.pid >> use.mib >> use.list >> number) {
        if (number == 0 || Lives(number)) world.uses.push_back(use);
      } else if (word == "used" && in >> use.gpu >> use.mib) {
        world.uses.push_back(use);
      } else if (word == "hang" && in >> word) {
        world.facts["hang " + word] = 1;
      } else if (word == "mig") {
        world.facts[word] = 1;
      } else {
        in >> world.facts[word];
      }
    }
  }
  return world;
}

nvmlReturn_t Enter(const std::string& call, World& world) {
  if (world.facts["hang " + call] != 0) {
    std::ofstream(std::string(getenv("FAKE_NVML")) + ".hung") << getpid() << "\n";
    for (;;) pause();
  }
  return static_cast<nvmlReturn_t>(world.facts[call]);
}

int NumberOf(nvmlDevice_t device) { return reinterpret_cast<char*>(device) - handles; }
int IndexOf(nvmlDevice_t device) { return NumberOf(device) % kInstance; }

nvmlReturn_t List(nvmlDevice_t device, const char* list, unsigned* count, void* out, int stride) {
  World world = Read();
  if (const nvmlReturn_t code = Enter("list", world); code != NVML_SUCCESS) return code;
  if (world.facts["mig"] != 0 && NumberOf(device) < kInstance) return NVML_ERROR_NO_PERMISSION;
  std::erase_if(world.uses,
                [&](const Use& use) { return use.gpu != IndexOf(device) || use.list != list; });
  const unsigned room = std::exchange(*count, world.uses.size());
  static bool has_grown = false;
  if (world.facts["grow"] != 0 && !std::exchange(has_grown, true))
    *count = room + world.facts["grow"];
  if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
  if (world.facts["stride"] != 0) stride = world.facts["stride"];
  for (size_t at = 0; at < world.uses.size(); ++at) {
    const Use& use = world.uses[at];
    struct {
      nvmlProcessInfo_v2_t info;
      uint64_t protected_memory;
    } record{};
    record.info.pid = use.pid;
    record.info.usedGpuMemory = use.mib < 0 ? ours::kValueNotAvailable : use.mib << kMiBShift;
    record.info.gpuInstanceId = record.info.computeInstanceId = 0xFFFFFFFF;
    std::memcpy(static_cast<char*>(out) + at * stride, &record, stride);
  }
  return NVML_SUCCESS;
}

}  // namespace

nvmlReturn_t nvmlInit_v2() {
  World world = Read();
  return Enter("init", world);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) {
  *count = Read().gpus.size();
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  *device = reinterpret_cast<nvmlDevice_t>(&handles[index]);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned length) {
  snprintf(uuid, length, "%s-%da1b2c3d-0000-0000-0000-000000000000",
           NumberOf(device) < kInstance ? "GPU" : "MIG", IndexOf(device));
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char* name, unsigned length) {
  snprintf(name, length, "Model %lld", Read().gpus.at(IndexOf(device)).first);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned* minor) {
  const int number = Read().gpus.at(IndexOf(device)).second;
  *minor = number;
  return number < 0 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t* pci) {
  *pci = {};
  pci->bus = 0xa0 + IndexOf(device);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device,
                                                    unsigned long long* clocksEventReasons) {
  const int throttled = Read().facts["throttled"];
  *clocksEventReasons = throttled / 1000 == IndexOf(device) ? throttled % 1000 : 0;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  const World world = Read();
  if (world.gpus.at(IndexOf(device)).first < 0) return NVML_ERROR_NOT_SUPPORTED;
  *memory = {};
  memory->total = world.gpus.at(IndexOf(device)).first << kMiBShift;
  for (const Use& use : world.uses) {
    if (use.gpu == IndexOf(device) && use.mib > 0) memory->used += use.mib << kMiBShift;
  }
  memory->free = memory->total - memory->used;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned* count,
                                                  nvmlProcessInfo_v1_t* out) {
  return List(device, "compute", count, out, sizeof *out);
}

#ifndef ONLY_FIRST_VERSIONS
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t device, unsigned* count,
                                                     nvmlProcessInfo_v2_t* out) {
  return List(device, "compute", count, out, sizeof *out);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device, unsigned* count,
                                                      nvmlProcessInfo_t* out) {
  return List(device, "graphics", count, out, sizeof *out);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned* count,
                                                        nvmlProcessInfo_t* out) {
  return List(device, "mps", count, out, sizeof *out);
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t /*device*/, unsigned* current, unsigned* pending) {
  *current = *pending = Read().facts["mig"];
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index,
                                                 nvmlDevice_t* instance) {
  if (index != 1) return NVML_ERROR_NOT_FOUND;  // slots may be empty
  *instance = reinterpret_cast<nvmlDevice_t>(&handles[kInstance + IndexOf(device)]);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t* set) {
  *set = reinterpret_cast<nvmlEventSet_t>(handles);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types,
                                      nvmlEventSet_t /*set*/) {
  handles[NumberOf(device)] = types == nvmlEventTypeXidCriticalError ? 1 : 0;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t /*set*/, nvmlEventData_t* event,
                                 unsigned /*timeout*/) {
  static int given = 0;
  const int xid = Read().facts["xid"];
  if (std::exchange(given, xid) == xid || handles[xid / 1000] == 0) return NVML_ERROR_TIMEOUT;
  *event = {reinterpret_cast<nvmlDevice_t>(&handles[xid / 1000]), nvmlEventTypeXidCriticalError,
            static_cast<unsigned>(xid % 1000)};
  return NVML_SUCCESS;
}
#endif
