#include "supervisor/sampling/gpu_sampler.h"

#include <algorithm>

#include "base/files.h"
#include "host/gpu/gpu_probe.h"
#include "host/process/holders.h"

namespace rankrun {

namespace {

bool IsGpuDevice(std::string_view path) {
  return path.starts_with("/dev/nvidia") || path == "/dev/dxg";
}

bool DevicesHaveUsualNames() {
  return std::ranges::any_of(ListFolder("/dev"),
                             [](const std::string& name) { return IsGpuDevice("/dev/" + name); });
}

bool HasDeviceOpen(pid_t pid, std::optional<int> minor) {
  return minor && GpuMinorsIn(FilesHeldBy(pid, false)).contains(*minor);
}

}  // namespace

DriverSample GpuSampler::Annotate(const GpuSnapshot& snapshot) const {
  const std::vector<Gpu> visible = VisibleGpus(snapshot, options_.visible_devices);
  DriverSample sample{Clock::now()};
  for (const Gpu& gpu : snapshot.gpus) {
    const size_t place = std::ranges::find(visible, gpu.index, &Gpu::index) - visible.begin();
    sample.gpus.push_back({.index = gpu.index,
                           .total = gpu.total,
                           .used = gpu.used,
                           .is_visible = place < visible.size(),
                           .ordinal = static_cast<int>(place),
                           .is_of_job = place < std::min(visible.size(), options_.gpus_of_job),
                           .has_mig = !gpu.mig_uuids.empty(),
                           .listing_problem = gpu.listing_problem,
                           .throttle_reasons = gpu.throttle_reasons});
    for (const GpuProcess& process : gpu.processes) {
      const std::string name = ReadProcess(process.pid).value_or(Process()).name;
      sample.gpus.back().users.push_back({.pid = process.pid,
                                          .used = process.used,
                                          .is_alive = PidExists(process.pid),
                                          .is_mps_server = name.starts_with("nvidia-cuda-mps")});
    }
  }
  return sample;
}

DriverSample GpuSampler::Sample(const GpuSnapshot& snapshot) {
  DriverSample sample = Annotate(snapshot);
  std::optional<std::set<pid_t>> job_pids;
  const auto is_of_job = [&](pid_t pid) {
    if (!job_pids) job_pids = options_.job_pids();
    return job_pids->contains(pid);
  };
  for (const Gpu& gpu : snapshot.gpus) minors_[gpu.index] = gpu.minor;
  if (!at_start_) {
    for (GpuSample& gpu : at_start_.emplace(sample).gpus) {
      for (const GpuUser& user : std::exchange(gpu.users, {})) {
        if (!is_of_job(user.pid)) {
          listed_at_start_.insert(gpu.users.emplace_back(user).pid);
        } else if (gpu.used) {
          *gpu.used -= user.used.value_or(0);
        }
      }
    }
  }
  for (GpuSample& gpu : sample.gpus) {
    for (GpuUser& user : gpu.users) {
      if (listed_at_start_.contains(user.pid)) continue;
      user.rank = Owner(user.pid);
      // One that lives is a survivor and named as that, or a stranger with a reused pid.
      user.was_of_job = !user.is_alive && is_of_job(user.pid);
    }
  }
  return sample;
}

// The pid may be the host's, so the process must also have a GPU open.
std::optional<int> GpuSampler::Owner(pid_t pid) {
  const std::optional<int> rank = options_.rank_of(pid);
  const std::optional<Process> process = rank ? ReadProcess(pid) : std::nullopt;
  if (!process || known_holders_.contains(process->id)) return process ? rank : std::nullopt;
  if (DevicesHaveUsualNames() &&
      std::ranges::none_of(FilesHeldBy(pid, false), IsGpuDevice, &HeldFile::path))
    return std::nullopt;
  std::erase_if(known_holders_, [](ProcessId id) { return !IsAlive(id); });
  known_holders_.insert(process->id);
  return rank;
}

std::optional<int> GpuSampler::MinorOf(int gpu) const {
  return minors_.contains(gpu) ? minors_.at(gpu) : std::nullopt;
}

std::optional<bool> GpuSampler::JobHasOpen(int gpu) const {
  if (!DevicesHaveUsualNames()) return std::nullopt;
  return std::ranges::any_of(options_.job_pids(),
                             [&](pid_t pid) { return HasDeviceOpen(pid, MinorOf(gpu)); });
}

std::vector<std::string> GpuSampler::DeviceHolders(int gpu) const {
  std::vector<std::string> holders;
  for (const pid_t pid : AllPids()) {
    const std::optional<Process> process =
        HasDeviceOpen(pid, MinorOf(gpu)) ? ReadProcess(pid) : std::nullopt;
    if (process && process->name != GpuProbe::kRole) holders.push_back(DescribeProcess(*process));
  }
  return holders;
}

}  // namespace rankrun
