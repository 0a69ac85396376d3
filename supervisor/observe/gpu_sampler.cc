#include "supervisor/observe/gpu_sampler.h"

#include <pwd.h>
#include <sys/stat.h>

#include "base/files.h"
#include "host/gpu/gpu_probe.h"
#include "host/net/net.h"
#include "host/process/holders.h"
#include "supervisor/diagnose/failure/cuda_oom.h"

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

// A dead process's memory stays allocated while anything has the device file that it opened.
std::vector<std::string> HoldersOf(const GpuSample& gpu) {
  std::vector<std::string> holders;
  for (const pid_t pid : AllPids()) {
    const std::optional<Process> process =
        HasDeviceOpen(pid, gpu.minor) ? ReadProcess(pid) : std::nullopt;
    if (process && process->name != GpuProbe::kRole) holders.push_back(DescribeProcess(*process));
  }
  return holders;
}

}  // namespace

DriverSample GpuSampler::Annotate(const GpuSnapshot& snapshot) const {
  const std::vector<Gpu> visible = VisibleGpus(snapshot, options_.visible_devices);
  DriverSample sample{.at = Clock::now(), .has_unified_memory = snapshot.has_unified_memory};
  for (const XidEvent& xid : snapshot.xids)
    sample.xids.push_back({xid.number, xid.gpu, HostName()});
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
                           .throttle_reasons = gpu.throttle_reasons,
                           .mhz = gpu.mhz,
                           .minor = gpu.minor,
                           .uuid = gpu.uuid});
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

DriverSample GpuSampler::Sample(const GpuSnapshot& snapshot, const JobTrees& trees,
                                bool names_holders) {
  DriverSample sample = Annotate(snapshot);
  std::optional<std::set<pid_t>> job_pids;
  const auto pids_of_job = [&]() -> const std::set<pid_t>& {
    return job_pids ? *job_pids : job_pids.emplace(trees.Pids());
  };
  if (!at_start_) {
    for (GpuSample& gpu : at_start_.emplace(sample).gpus) {
      for (const GpuUser& user : std::exchange(gpu.users, {})) {
        if (!pids_of_job().contains(user.pid)) {
          listed_at_start_.insert(gpu.users.emplace_back(user).pid);
          if (const std::optional<Process> process = ReadProcess(user.pid))
            gpu.users.back().description = DescribeProcess(*process);
        } else if (gpu.used) {
          *gpu.used -= user.used.value_or(0);
        }
      }
    }
  }
  for (GpuSample& gpu : sample.gpus) {
    for (GpuUser& user : gpu.users) {
      if (listed_at_start_.contains(user.pid)) continue;
      user.owner = Owner(user.pid, trees);
      // One that lives is a survivor and named as that, or a stranger with a reused pid.
      user.was_of_job = !user.is_alive && pids_of_job().contains(user.pid);
    }
    if (options_.has_budget && known_holders_.empty() && DevicesHaveUsualNames())
      gpu.is_open_in_job = std::ranges::any_of(
          pids_of_job(), [&](pid_t pid) { return HasDeviceOpen(pid, gpu.minor); });
    if (names_holders) gpu.holders = HoldersOf(gpu);
  }
  return sample;
}

// The pid may be the host's, so the process must also have a GPU open.
std::optional<RankId> GpuSampler::Owner(pid_t pid, const JobTrees& trees) {
  std::optional<RankId> rank = trees.OwnerOf(pid);
  const std::optional<Process> process = rank ? ReadProcess(pid) : std::nullopt;
  if (!process || known_holders_.contains(process->id)) return process ? rank : std::nullopt;
  if (DevicesHaveUsualNames() &&
      std::ranges::none_of(FilesHeldBy(pid, false), IsGpuDevice, &HeldFile::path))
    return std::nullopt;
  std::erase_if(known_holders_, [](ProcessId id) { return !IsAlive(id); });
  known_holders_.insert(process->id);
  return rank;
}

GpuTenant IdentifyTenant(GpuUser user, const RankId& failed, const JobTrees& trees) {
  if (!user.owner) user.owner = trees.OwnerOf(user.pid);
  user.is_alive = PidExists(user.pid);
  GpuTenant tenant = TenantOf(user, failed);
  const std::optional<Process> process = ReadProcess(user.pid);
  struct stat folder {};
  if (tenant.kind != GpuTenant::Kind::kOutsider || !process ||
      stat(ProcPath(user.pid, "").c_str(), &folder) != 0)
    return tenant;
  passwd entry{};
  passwd* found = nullptr;
  char buffer[4 * kKiB];
  getpwuid_r(folder.st_uid, &entry, buffer, sizeof buffer, &found);
  tenant.description = DescribeProcess(*process);
  tenant.user = found != nullptr ? found->pw_name : std::to_string(folder.st_uid);
  return tenant;
}

}  // namespace rankrun
