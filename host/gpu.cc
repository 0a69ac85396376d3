#include "host/gpu.h"

#include <algorithm>
#include <set>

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

Json ToJson(const GpuSnapshot& snapshot) {
  Json::Array gpus;
  for (const Gpu& gpu : snapshot.gpus) {
    Json::Array processes;
    for (const GpuProcess& process : gpu.processes) {
      processes.emplace_back(Json::Object{{"pid", process.pid}, {"used", process.used}});
    }
    gpus.emplace_back(Json::Object{{"index", gpu.index},
                                   {"uuid", gpu.uuid},
                                   {"pci_address", gpu.pci_address},
                                   {"minor", gpu.minor},
                                   {"total", gpu.total},
                                   {"used", gpu.used},
                                   {"mig_uuids", gpu.mig_uuids},
                                   {"processes", std::move(processes)},
                                   {"listing_problem", gpu.listing_problem}});
  }
  return Json::Object{{"gpus", std::move(gpus)},
                      {"problem", snapshot.problem},
                      {"driver_failed", snapshot.driver_failed}};
}

GpuSnapshot GpuSnapshotFromJson(const Json& json) {
  GpuSnapshot snapshot{.problem = json["problem"].text().value_or(""),
                       .driver_failed = json["driver_failed"].boolean().value_or(false)};
  for (const Json& item : json["gpus"].items()) {
    Gpu gpu{.index = static_cast<int>(item["index"].integer().value_or(0)),
            .uuid = item["uuid"].text().value_or(""),
            .pci_address = item["pci_address"].text().value_or(""),
            .minor = item["minor"].integer(),
            .total = item["total"].integer(),
            .used = item["used"].integer(),
            .mig_uuids = item["mig_uuids"].texts(),
            .listing_problem = item["listing_problem"].text().value_or("")};
    for (const Json& process : item["processes"].items()) {
      gpu.processes.push_back(
          {static_cast<pid_t>(process["pid"].integer().value_or(0)), process["used"].integer()});
    }
    snapshot.gpus.push_back(std::move(gpu));
  }
  return snapshot;
}

std::vector<Gpu> VisibleGpus(const std::vector<Gpu>& all,
                             const std::optional<std::string>& visible_devices) {
  if (!visible_devices) return all;
  std::vector<Gpu> visible;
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
