#include "host/gpu/gpu.h"

#include <algorithm>
#include <set>

#include "base/json_fields.h"
#include "base/text.h"

namespace rankrun {
namespace {

// An entry is an index, or a prefix that fits exactly one UUID.
const Gpu* FindGpu(const std::vector<Gpu>& all, std::string_view entry) {
  const std::optional<int> index = ToNumber<int>(entry);
  if (index) return *index >= 0 && *index < std::ssize(all) ? &all[*index] : nullptr;
  if (entry.starts_with("MIG-GPU-")) entry = Split(entry.substr(4), '/')[0];  // MIG-GPU-uuid/1/0
  if (!entry.starts_with("GPU-") && !entry.starts_with("MIG-")) return nullptr;
  const auto fits = [&](const std::string& uuid) { return uuid.starts_with(entry); };
  const Gpu* found = nullptr;
  for (const Gpu& gpu : all) {
    if (!fits(gpu.uuid) && std::none_of(gpu.mig_uuids.begin(), gpu.mig_uuids.end(), fits)) continue;
    if (found != nullptr) return nullptr;
    found = &gpu;
  }
  return found;
}

}  // namespace

RANKRUN_FIELDS(GpuProcess, pid, used)
RANKRUN_FIELDS(Gpu, index, uuid, model, pci_address, minor, total, used, mig_uuids, processes,
               listing_problem, throttle_reasons, mhz)
RANKRUN_FIELDS(XidEvent, gpu, number)
RANKRUN_FIELDS(GpuSnapshot, gpus, problem, driver_failed, has_unified_memory, cuda_uuids, xids)

Json ToJson(const GpuSnapshot& snapshot) { return Encode(snapshot); }

GpuSnapshot GpuSnapshotFromJson(const Json& json) { return Decoded<GpuSnapshot>(json); }

std::vector<Gpu> VisibleGpus(const GpuSnapshot& snapshot,
                             const std::optional<std::string>& visible_devices) {
  const std::vector<Gpu>& all = snapshot.gpus;
  std::vector<Gpu> visible;
  if (snapshot.cuda_uuids) {
    for (const std::string& uuid : *snapshot.cuda_uuids) {
      if (const Gpu* gpu = FindGpu(all, uuid)) visible.push_back(*gpu);
    }
    return visible;
  }
  if (!visible_devices) return all;
  std::set<std::string_view> seen;
  for (const std::string_view entry : Split(*visible_devices, ',')) {
    const Gpu* gpu = FindGpu(all, Trim(entry));
    if (gpu == nullptr) break;                        // an invalid entry hides all that follow
    if (!seen.insert(Trim(entry)).second) return {};  // and a repeated one hides everything
    visible.push_back(*gpu);
  }
  return visible;
}

}  // namespace rankrun
