#include "launcher/options/devices.h"

#include "base/files.h"
#include "base/text.h"
#include "host/gpu/gpu_probe.h"
#include "host/installation.h"
#include "host/process/command.h"

namespace rankrun {
namespace {

// Without persistence mode, bringing up eight GPUs takes tens of seconds.
constexpr Duration kDriverPatience = 60s;

// A file that a maker's driver brings, and the module of torch that counts its devices.
constexpr std::pair<const char*, const char*> kOtherMakers[] = {
    {"/dev/kfd", "cuda"},
    {"/sys/module/xe", "xpu"},
    {"/sys/module/i915", "xpu"},
    {"/dev/accel", "accelerator"},
    {"/dev/davinci_manager", "accelerator"}};

}  // namespace

const GpuSnapshot& Devices::Visible() {
  if (!visible_) {
    visible_ = SnapshotGpus(environment_, kDriverPatience);
    const auto chosen = Lookup(environment_, "CUDA_VISIBLE_DEVICES");
    visible_->gpus = VisibleGpus(*visible_, chosen);
    if (visible_->gpus.empty() && visible_->problem.empty()) {
      visible_->problem =
          fmt::format("CUDA_VISIBLE_DEVICES={} shows no GPU", Quoted(chosen.value_or("")));
    }
  }
  return *visible_;
}

// Other makers' accelerators are counted by the job's own PyTorch, in a process of its own.
int Devices::AskTorch(const std::string& module) const {
  const std::string code = fmt::format("import torch; print(torch.{}.device_count())", module);
  return ToNumber<int>(AskPython(code, environment_).value_or("")).value_or(0);
}

int Devices::CountOtherMakers() const {
  for (const auto& [sign, module] : kOtherMakers) {
    if (const int count = Exists(sign) ? AskTorch(module) : 0; count > 0) return count;
  }
  return 0;
}

bool Devices::AreAllOtherMakers() { return Visible().gpus.empty() && CountOtherMakers() > 0; }

Result<int> Devices::CountRanks(const RankCount& wanted) {
  const std::string& device = wanted.device;
  if (device.empty()) return wanted.number;
  const int cpus = static_cast<int>(std::min<size_t>(AllowedCpus().size(), kMostLocalRanks));
  if (device == "cpu") return cpus;
  if (device != "gpu" && device != "auto") {
    if (const int count = AskTorch(device); count > 0) return count;
    return Fail("--nproc-per-node {0}: PyTorch finds no {0}; give a number, or auto, gpu or cpu",
                device);
  }
  const GpuSnapshot& visible = Visible();
  int count =
      static_cast<int>(visible.cuda_uuids ? visible.cuda_uuids->size() : visible.gpus.size());
  if (count == 0 && device == "auto") count = CountOtherMakers();
  if (count == 0 && device == "gpu" && Exists("/dev/kfd")) count = AskTorch("cuda");
  if (count > 0) return count;
  // A driver that is there but broken must not quietly turn 8 GPU ranks into 128 CPU ranks.
  if (device == "auto" && !visible.driver_failed) return cpus;
  return Fail("--nproc-per-node {}: {}; give a number, or cpu", device, visible.problem);
}

Result<std::vector<std::string>> Devices::OnePerRank(int ranks) const {
  std::vector<std::string> devices;
  const std::optional<std::string> chosen = Lookup(environment_, "CUDA_VISIBLE_DEVICES");
  if (!chosen) {
    for (int rank = 0; rank < ranks; ++rank) devices.push_back(std::to_string(rank));
    return devices;
  }
  for (const std::string_view entry : Split(*chosen, ',')) {
    if (!Trim(entry).empty()) devices.emplace_back(Trim(entry));
  }
  if (std::ssize(devices) >= ranks) return devices;
  return Fail(
      "--virtual-local-rank: CUDA_VISIBLE_DEVICES={} has {} for {}; list more or start fewer",
      Quoted(*chosen), Counted(devices.size(), "GPU"), Counted(ranks, "rank"));
}

Result<std::vector<CpuSet>> Devices::CpusPerRank(NumaBinding binding, int ranks) {
  const GpuSnapshot& visible = Visible();
  if (std::ssize(visible.gpus) < ranks) {
    return Fail("--numa-binding needs an NVIDIA GPU for each rank, but {}; leave the option out",
                visible.gpus.empty()
                    ? visible.problem
                    : fmt::format("{} ranks share {}", ranks, Counted(visible.gpus.size(), "GPU")));
  }
  std::vector<std::string> addresses;
  addresses.reserve(visible.gpus.size());
  for (const Gpu& gpu : visible.gpus) addresses.push_back(gpu.pci_address);
  std::vector<CpuSet> cpus;
  for (int rank = 0; rank < ranks; ++rank) {
    Result<CpuSet> near = CpusNearGpu(binding, addresses, rank, AllowedCpus());
    if (!near) return Fail("--numa-binding: {}; choose another mode or none", near.error().message);
    cpus.push_back(std::move(*near));
  }
  return cpus;
}

}  // namespace rankrun
