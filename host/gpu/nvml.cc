#include "host/gpu/nvml.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "base/text.h"
#include "host/gpu/nvml_abi.h"

namespace rankrun {
namespace {

constexpr unsigned kMostDevices = 256;
constexpr unsigned kMostProcesses = 65536;
// Drivers 535.43 to 535.86 write records of this size where the header promises 24 bytes.
constexpr unsigned kOversizedRecord = 32;

std::string Meaning(int code) {
  switch (code) {
    case nvml::kNotSupported:
      return "not supported here";
    case nvml::kNoPermission:
      return "no permission";
    case nvml::kDriverNotLoaded:
      return "the driver is not loaded";
    case nvml::kFunctionNotFound:
      return "the driver is too old";
    case nvml::kGpuLost:
      return "the GPU has fallen off the bus";
    case nvml::kVersionMismatch:
      return "the driver and its library differ in version";
    default:
      return fmt::format("NVML error {}", code);
  }
}

// The buffer was zeroed, so a record of the wrong stride shows as pid 0 or as data past the end.
unsigned GuessStride(const std::vector<char>& buffer, unsigned count, unsigned promised) {
  for (const unsigned stride : {promised, kOversizedRecord, nvml::kProcessSizeV1}) {
    bool fits = std::all_of(buffer.begin() + static_cast<ptrdiff_t>(count) * stride, buffer.end(),
                            [](char byte) { return byte == 0; });
    for (size_t at = 0; fits && at < count; ++at) {
      int32_t pid = 0;
      std::memcpy(&pid, &buffer[at * stride], sizeof pid);
      fits = pid > 0;
    }
    if (fits) return stride;
  }
  return promised;
}

class Driver {
 public:
  Driver() : library_(dlopen("libnvidia-ml.so.1", RTLD_LAZY)) {
    if (library_ == nullptr) {
      problem_ = "no NVIDIA driver is installed (libnvidia-ml.so.1 was not found)";
    } else if (const int code = CallNewest("nvmlInit", {"_v2", ""}); code != nvml::kSuccess) {
      problem_ = "the NVIDIA driver cannot be used: " + Meaning(code);
      failed_ = code != nvml::kDriverNotLoaded;
    } else if (Call("nvmlEventSetCreate", &events_) != nvml::kSuccess) {
      events_ = nullptr;
    }
  }

  GpuSnapshot Snapshot() {
    if (!problem_.empty()) return {.problem = problem_, .driver_failed = failed_};
    GpuSnapshot snapshot;
    unsigned count = 0;
    CallNewest("nvmlDeviceGetCount", {"_v2", ""}, &count);
    for (unsigned index = 0; index < std::min(count, kMostDevices); ++index) {
      nvml::Device device = nullptr;
      // The count includes GPUs that this user may not open.
      if (CallNewest("nvmlDeviceGetHandleByIndex", {"_v2", ""}, index, &device) == nvml::kSuccess) {
        snapshot.gpus.push_back(
            Describe(device, static_cast<int>(index), snapshot.has_unified_memory));
        if (events_ != nullptr && watched_.emplace(device, index).second) {
          Call("nvmlDeviceRegisterEvents", device, nvml::kXidEvents, events_);
        }
      }
    }
    if (snapshot.gpus.empty()) snapshot.problem = "the NVIDIA driver shows no GPU";
    snapshot.xids = TakeXids();
    return snapshot;
  }

 private:
  std::vector<XidEvent> TakeXids() const {
    std::vector<XidEvent> xids;
    for (unsigned taken = 0; events_ != nullptr && taken < kMostDevices; ++taken) {
      nvml::Event event{};
      if (CallNewest("nvmlEventSetWait", {"_v2", ""}, events_, &event, 0U) != nvml::kSuccess) break;
      const auto gpu = watched_.find(event.device);
      if (gpu != watched_.end()) xids.push_back({gpu->second, static_cast<int>(event.data)});
    }
    return xids;
  }

  template <typename... Args>
  int Call(const std::string& name, Args... args) const {
    void* function = dlsym(library_, name.c_str());
    if (function == nullptr) return nvml::kFunctionNotFound;
    return reinterpret_cast<int (*)(Args...)>(function)(args...);
  }

  template <typename... Args>
  int CallNewest(const std::string& name, std::initializer_list<const char*> versions,
                 Args... args) const {
    int code = nvml::kFunctionNotFound;
    for (const char* version : versions) {
      code = Call(name + version, args...);
      if (code != nvml::kFunctionNotFound) break;
    }
    return code;
  }

  std::string Uuid(nvml::Device device) const {
    char uuid[nvml::kUuidSize + 1] = {};
    Call("nvmlDeviceGetUUID", device, &uuid[0], nvml::kUuidSize);
    return uuid;
  }

  Gpu Describe(nvml::Device device, int index, bool& has_unified_memory) const {
    char model[nvml::kNameSize + 1] = {};
    Call("nvmlDeviceGetName", device, &model[0], nvml::kNameSize);
    Gpu gpu{.index = index, .uuid = Uuid(device), .model = model};
    if (unsigned minor = 0; Call("nvmlDeviceGetMinorNumber", device, &minor) == nvml::kSuccess) {
      gpu.minor = minor;
    }
    nvml::PciInfo pci{};
    if (CallNewest("nvmlDeviceGetPciInfo", {"_v3", "_v2"}, device, &pci) == nvml::kSuccess) {
      gpu.pci_address = fmt::format("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device);
    }
    nvml::Memory memory{};
    const int of_memory = Call("nvmlDeviceGetMemoryInfo", device, &memory);
    has_unified_memory |= of_memory == nvml::kNotSupported;
    if (of_memory == nvml::kSuccess) {
      gpu.total = memory.total;
      gpu.used = memory.used;
    }
    uint64_t reasons = 0;
    if (Call("nvmlDeviceGetCurrentClocksEventReasons", device, &reasons) == nvml::kFunctionNotFound)
      Call("nvmlDeviceGetCurrentClocksThrottleReasons", device, &reasons);  // before driver 535
    gpu.throttle_reasons = static_cast<int64_t>(reasons) & nvml::kThrottled;
    if (unsigned mhz = 0;
        Call("nvmlDeviceGetClockInfo", device, nvml::kSmClock, &mhz) == nvml::kSuccess)
      gpu.mhz = static_cast<int>(mhz);
    // Under MIG only the instances answer an ordinary user.
    const std::vector<nvml::Device> instances = MigInstances(device);
    for (nvml::Device instance : instances) gpu.mig_uuids.push_back(Uuid(instance));
    for (nvml::Device part : instances.empty() ? std::vector{device} : instances) {
      const int code = AddProcesses(part, "nvmlDeviceGetComputeRunningProcesses", gpu);
      if (code != nvml::kSuccess) gpu.listing_problem = Meaning(code);
      AddProcesses(part, "nvmlDeviceGetGraphicsRunningProcesses", gpu);
      AddProcesses(part, "nvmlDeviceGetMPSComputeRunningProcesses", gpu);
    }
    return gpu;
  }

  std::vector<nvml::Device> MigInstances(nvml::Device device) const {
    std::vector<nvml::Device> instances;
    unsigned current = 0;
    unsigned pending = 0;
    if (Call("nvmlDeviceGetMigMode", device, &current, &pending) != nvml::kSuccess ||
        current == 0) {
      return instances;
    }
    unsigned slots = 8;
    Call("nvmlDeviceGetMaxMigDeviceCount", device, &slots);
    for (unsigned slot = 0; slot < std::min(slots, kMostDevices); ++slot) {
      nvml::Device instance = nullptr;
      if (Call("nvmlDeviceGetMigDeviceHandleByIndex", device, slot, &instance) == nvml::kSuccess) {
        instances.push_back(instance);
      }
    }
    return instances;
  }

  int AddProcesses(nvml::Device device, const std::string& function, Gpu& gpu) const {
    // _v2 comes first because its record has kept its size. The plain name is version 1.
    for (const std::string_view version : {"_v2", "_v3", ""}) {
      std::vector<char> buffer;
      unsigned count = 0;
      int code = nvml::kInsufficientSize;
      for (int tries = 0; tries < 5 && code == nvml::kInsufficientSize; ++tries) {
        count = std::min(2 * count + 32, kMostProcesses);  // the list can grow between calls
        buffer.assign(size_t{count} * kOversizedRecord, 0);
        code = Call(function + std::string(version), device, &count, buffer.data());
      }
      if (code == nvml::kFunctionNotFound) continue;
      if (code == nvml::kSuccess && size_t{count} * kOversizedRecord <= buffer.size()) {
        const unsigned promised = version.empty() ? nvml::kProcessSizeV1 : nvml::kProcessSizeV2;
        AddRecords(buffer, count, GuessStride(buffer, count, promised), gpu);
      }
      return code;
    }
    return nvml::kFunctionNotFound;
  }

  static void AddRecords(const std::vector<char>& buffer, unsigned count, unsigned stride,
                         Gpu& gpu) {
    for (size_t at = 0; at < count; ++at) {
      nvml::ProcessHead head{};
      std::memcpy(&head, &buffer[at * stride], sizeof head);
      GpuProcess process{.pid = static_cast<pid_t>(head.pid)};
      if (process.pid <= 0) continue;
      const auto most = static_cast<uint64_t>(gpu.total.value_or(INT64_MAX));
      if (head.used != nvml::kValueNotAvailable && head.used <= most) process.used = head.used;
      // A process on two of the lists holds its memory once.
      const auto known =
          std::find_if(gpu.processes.begin(), gpu.processes.end(),
                       [&](const GpuProcess& other) { return other.pid == process.pid; });
      if (known == gpu.processes.end()) {
        gpu.processes.push_back(process);
      } else {
        known->used = std::max(known->used, process.used);
      }
    }
  }

  void* library_;
  void* events_ = nullptr;
  std::map<nvml::Device, int> watched_;
  std::string problem_;
  bool failed_ = false;
};

}  // namespace

GpuSnapshot QueryNvml() {
  static Driver driver;  // initialised once: doing so for each sample stalls the GPU
  return driver.Snapshot();
}

}  // namespace rankrun
