#include "launcher/devices.h"

#include "base/files.h"
#include "base/text.h"
#include "host/command.h"
#include "host/gpu_probe.h"
#include "host/installation.h"

namespace rankrun {
namespace {

// Without persistence mode, bringing up eight GPUs takes tens of seconds.
constexpr Duration kDriverPatience = 60s;

}  // namespace

const GpuSnapshot& Devices::Visible() {
  if (!visible_) {
    visible_ = SnapshotGpus(kDriverPatience);
    const auto chosen = Lookup(environment_, "CUDA_VISIBLE_DEVICES");
    visible_->gpus = VisibleGpus(visible_->gpus, chosen);
    if (visible_->gpus.empty() && visible_->problem.empty()) {
      visible_->problem =
          fmt::format("CUDA_VISIBLE_DEVICES={} shows no GPU", Quoted(chosen.value_or("")));
    }
  }
  return *visible_;
}

// Other makers' accelerators are counted by the job's own PyTorch, in a process of its own.
int Devices::AskTorch(const std::string& module) const {
  const Result<Interpreter> python = FindPython(environment_);
  if (!python) return 0;
  const std::string code = fmt::format("import torch; print(torch.{}.device_count())", module);
  const std::string printed = OutputOf({python->name, "-c", code}, environment_, 5min).value_or("");
  return ToNumber<int>(Split(Trim(printed), '\n').back()).value_or(0);
}

Result<int> Devices::CountRanks(const RankCount& wanted) {
  const std::string& device = wanted.device;
  if (device.empty()) return wanted.number;
  int count = 0;
  if (device == "gpu" || device == "auto") {
    count = static_cast<int>(Visible().gpus.size());
    if (count == 0 && Exists("/dev/kfd")) count = AskTorch("cuda");  // AMD
  }
  const bool may_have_xpu = Exists("/sys/module/xe") || Exists("/sys/module/i915");
  if (device == "xpu" || (device == "auto" && count == 0 && may_have_xpu)) count = AskTorch("xpu");
  if (count > 0) return count;
  // A driver that is there but broken must not quietly turn 8 GPU ranks into 128 CPU ranks.
  if (device == "cpu" || (device == "auto" && !Visible().driver_failed)) {
    return static_cast<int>(std::min<size_t>(AllowedCpus().size(), kMostLocalRanks));
  }
  return Fail("--nproc-per-node {}: {}; give a number, or cpu", device,
              device == "xpu" ? "PyTorch finds no XPU" : Visible().problem);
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
