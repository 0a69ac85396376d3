// libnvidia-ml.so.1. Each call reads the node afresh.

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include <cstdio>
#include <cstring>
#include <set>
#include <utility>

#include "tests/simgpu/node.h"

struct nvmlDevice_st {};

struct nvmlEventSet_st {
  std::set<int> gpus;
  std::map<simgpu::Xid, int> told;
};

using simgpu::Node;
using simgpu::ReadNode;

namespace {

constexpr int kFirstInstance = 64;  // handles from here on are MIG instances
constexpr unsigned kFullClockMhz = 1410;
nvmlDevice_st handles[2 * kFirstInstance];

bool IsInstance(nvmlDevice_t device) { return device - handles >= kFirstInstance; }
int IndexOf(nvmlDevice_t device) { return static_cast<int>(device - handles) % kFirstInstance; }
simgpu::Gpu GpuOf(nvmlDevice_t device) { return ReadNode().gpus.at(IndexOf(device)); }

nvmlReturn_t CopyText(const std::string& text, char* out, unsigned length) {
  return snprintf(out, length, "%s", text.c_str()) < static_cast<int>(length)
             ? NVML_SUCCESS
             : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t List(nvmlDevice_t device, const char* list, unsigned* count, void* out, int stride) {
  Node node = ReadNode();
  if (const int code = node.Enter("list"); code != 0) return static_cast<nvmlReturn_t>(code);
  if (node.quirks["mig"] != 0 && !IsInstance(device)) return NVML_ERROR_NO_PERMISSION;
  std::erase_if(node.uses,
                [&](const auto& use) { return use.gpu != IndexOf(device) || use.list != list; });
  const unsigned room = std::exchange(*count, node.uses.size());
  static bool has_grown = false;
  if (node.quirks["grow"] != 0 && !std::exchange(has_grown, true))
    *count = room + node.quirks["grow"];
  if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
  if (node.quirks["stride"] != 0) stride = node.quirks["stride"];
  for (size_t at = 0; at < node.uses.size(); ++at) {
    const simgpu::Use& use = node.uses[at];
    const nvmlProcessDetail_v1_t longest = {
        use.pid,
        static_cast<unsigned long long>(use.bytes < 0 ? NVML_VALUE_NOT_AVAILABLE : use.bytes),
        0xFFFFFFFF, 0xFFFFFFFF};
    std::memcpy(static_cast<char*>(out) + at * stride, &longest, stride);
  }
  return NVML_SUCCESS;
}

}  // namespace

nvmlReturn_t nvmlInit_v2() { return static_cast<nvmlReturn_t>(ReadNode().Enter("init")); }
nvmlReturn_t nvmlInit() { return nvmlInit_v2(); }
nvmlReturn_t nvmlInitWithFlags(unsigned /*flags*/) { return nvmlInit_v2(); }
nvmlReturn_t nvmlShutdown() { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) {
  *count = ReadNode().gpus.size();
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  if (index >= ReadNode().gpus.size()) return NVML_ERROR_INVALID_ARGUMENT;
  *device = &handles[index];
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char* address, nvmlDevice_t* device) {
  unsigned bus = 0;
  sscanf(address, "%*x:%x", &bus);
  return nvmlDeviceGetHandleByIndex_v2(bus - simgpu::kFirstPciBus, device);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned length) {
  return CopyText(simgpu::UuidText(IsInstance(device) ? "MIG" : "GPU", IndexOf(device)), uuid,
                  length);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char* name, unsigned length) {
  return CopyText(ModelOf(GpuOf(device)), name, length);
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned* minor) {
  const int number = GpuOf(device).minor;
  *minor = number;
  return number < 0 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t* pci) {
  *pci = {.bus = static_cast<unsigned>(simgpu::kFirstPciBus + IndexOf(device))};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device,
                                                    unsigned long long* reasons) {
  *reasons = GpuOf(device).throttle_reasons;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t /*type*/, unsigned* mhz) {
  *mhz = kFullClockMhz * GpuOf(device).clock_percent / 100;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t /*device*/, nvmlClockType_t /*type*/,
                                       unsigned* mhz) {
  *mhz = kFullClockMhz;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  const Node node = ReadNode();
  const int64_t total = node.gpus.at(IndexOf(device)).total;
  if (total < 0) return NVML_ERROR_NOT_SUPPORTED;
  memory->total = total;
  memory->used = node.UsedOn(IndexOf(device));
  memory->free = memory->total - memory->used;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned* count,
                                                  nvmlProcessInfo_v1_t* out) {
  return List(device, "compute", count, out, sizeof *out);
}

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
  *current = *pending = ReadNode().quirks["mig"];
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index,
                                                 nvmlDevice_t* instance) {
  if (index != 1) return NVML_ERROR_NOT_FOUND;  // slots may be empty
  *instance = &handles[kFirstInstance + IndexOf(device)];
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t* set) {
  *set = new nvmlEventSet_st{.told = ReadNode().xid_counts};  // earlier events are not replayed
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types,
                                      nvmlEventSet_t set) {
  if ((types & nvmlEventTypeXidCriticalError) != 0) set->gpus.insert(IndexOf(device));
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t* event, unsigned /*ms*/) {
  for (const auto& [xid, count] : ReadNode().xid_counts) {
    if (!set->gpus.contains(xid.gpu) || set->told[xid] >= count) continue;
    ++set->told[xid];
    *event = {&handles[xid.gpu], nvmlEventTypeXidCriticalError, static_cast<unsigned>(xid.number)};
    return NVML_SUCCESS;
  }
  return NVML_ERROR_TIMEOUT;
}

// PyTorch insists that these exist.
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t /*device*/, unsigned /*link*/,
                                                 nvmlIntNvLinkDeviceType_t* /*type*/) {
  return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t /*device*/, unsigned /*link*/,
                                                 nvmlPciInfo_t* /*pci*/) {
  return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t /*device*/, nvmlGpuFabricInfoV_t* /*info*/) {
  return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = 12090;
  return NVML_SUCCESS;
}
