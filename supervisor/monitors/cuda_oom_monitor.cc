#include "supervisor/monitors/cuda_oom_monitor.h"

#include <fmt/format.h>
#include <pwd.h>
#include <sys/stat.h>
#include <algorithm>
#include "base/files.h"
#include "base/text.h"
#include "host/process/process.h"
#include "supervisor/report/cuda_oom_diagnosis.h"

namespace rankrun {

namespace {

constexpr Bytes kLargestContext = kGiB;

// Looking up a user may wait for a directory server.
CudaOomScene WithDescriptions(CudaOomScene scene) {
  for (GpuTenant& tenant : scene.tenants) {
    const std::optional<Process> process = ReadProcess(tenant.pid);
    struct stat owner {};
    if (tenant.kind != GpuTenant::Kind::kOutsider || !process ||
        stat(ProcPath(tenant.pid, "").c_str(), &owner) != 0)
      continue;
    passwd entry{};
    passwd* found = nullptr;
    char buffer[4 * kKiB];
    getpwuid_r(owner.st_uid, &entry, buffer, sizeof buffer, &found);
    tenant.description =
        fmt::format("{} of user {}", DescribeProcess(*process),
                    found != nullptr ? found->pw_name : std::to_string(owner.st_uid));
  }
  return scene;
}

// The only one that the rank was on, or else the one with the message's number. A rank that found
// no room even for its context has neither, and then it is the only one of the job's that is full.
const GpuSample* GpuOf(const CudaOomMessage& message, const VramCurve& curve,
                       const DriverSample& sample) {
  if (curve.by_gpu.size() == 1) return sample.Find(curve.by_gpu.begin()->first);
  const auto fits = [&](const GpuSample& gpu) {
    if (message.gpu) return gpu.is_visible && gpu.ordinal == message.gpu;
    return curve.by_gpu.empty() && gpu.is_of_job && gpu.total && gpu.used &&
           *gpu.total - *gpu.used < kLargestContext;
  };
  return std::ranges::count_if(sample.gpus, fits) == 1 ? &*std::ranges::find_if(sample.gpus, fits)
                                                       : nullptr;
}

}  // namespace

GpuTenant CudaOomMonitor::Identify(const GpuUser& user, const event::RankExited& exited) {
  using enum GpuTenant::Kind;
  GpuTenant tenant{kUnknown, user.pid, user.used.value_or(0)};
  const std::optional<InnerFailure>& inner = exited.evidence.inner;
  const std::optional<int> slot = user.rank ? user.rank : keepers_.RankOf(user.pid);
  for (const ActivityMonitor::Rank& rank : activity_.Ranks()) {
    if (rank.pid != user.pid && (rank.is_inner || rank.slot != slot)) continue;
    const bool is_self = inner ? rank.pid == inner->rank.pid : rank.slot == exited.rank;
    return {is_self ? kSelf : kPeer, user.pid, tenant.used, rank.rank};
  }
  tenant.kind = slot ? kSelf : PidExists(user.pid) && !user.is_mps_server ? kOutsider : kUnknown;
  return tenant;
}

CudaOomScene CudaOomMonitor::SceneOf(const event::RankExited& exited, CudaOomMessage message,
                                     const DriverSample& sample) {
  const std::optional<InnerFailure>& inner = exited.evidence.inner;
  CudaOomScene scene{
      .curve = gpus_.CurveOf(inner.has_value(), inner ? inner->rank.local_rank : exited.rank)};
  const GpuSample* gpu = GpuOf(message, scene.curve, sample);
  std::vector<GpuUser> users = gpu != nullptr ? gpu->users : std::vector<GpuUser>();
  // The message is of the very moment, and of the right GPU.
  std::erase_if(users, [&](const GpuUser& user) {
    return !message.processes.empty() && !message.processes.contains(user.pid);
  });
  for (const auto& [pid, used] : message.processes) {
    const auto listed = std::ranges::find(users, pid, &GpuUser::pid);
    (listed != users.end() ? *listed : users.emplace_back(GpuUser{pid})).used = used;
  }
  for (const GpuUser& user : users) scene.tenants.push_back(Identify(user, exited));
  if (!message.capacity && gpu != nullptr) message.capacity = gpu->total;
  scene.message = std::move(message);
  const auto startup = agents_.startups().find(exited.rank);
  if (const auto began_at =
          startup != agents_.startups().end() ? startup->second.steps_began_at() : std::nullopt)
    scene.trained_for = exited.evidence.raised_at.value_or(exited.at) - *began_at;
  for (const char* variable : {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"})
    scene.has_expandable_segments |=
        Contains(Lookup(environment_, variable).value_or(""), "expandable_segments:True");
  return scene;
}

void CudaOomMonitor::Explain(event::RankExited exited,
                             const std::function<void(event::RankExited)>& then) {
  const std::optional<CudaOomMessage> message = ParseCudaOom(exited.evidence.traceback);
  if (!message || !exited.evidence.details.empty()) return then(std::move(exited));
  gpus_.SampleNow([this, exited, message, then](const DriverSample& sample) {
    const CudaOomScene scene = SceneOf(exited, *message, sample);
    background_.Run<CudaOomScene>(
        1s, [scene] { return WithDescriptions(scene); },
        [this, exited = exited, scene, then](const std::optional<CudaOomScene>& described) mutable {
          const std::optional<InnerFailure>& inner = exited.evidence.inner;
          if (const std::optional<CudaOom> oom = Diagnose(described.value_or(scene)))
            exited.evidence.details = Describe(
                *oom, scene,
                growth_.CauseOf(inner.has_value(), inner ? inner->rank.local_rank : exited.rank,
                                Resource::kVram));
          then(std::move(exited));
        });
  });
}

}  // namespace rankrun
