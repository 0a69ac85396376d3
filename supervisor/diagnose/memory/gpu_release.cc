#include "supervisor/diagnose/memory/gpu_release.h"

namespace rankrun {

namespace {

constexpr Duration kPatienceWithUnattributed = 5s;
// No rank has reached a GPU by then, so all that is in use is someone else's.
constexpr Duration kBeforeRanksAllocate = 2s;
constexpr double kMuchOfAGpu = 0.15;
constexpr Bytes kNoise = 256 * kMiB;

// Memory that no living process of this PID namespace accounts for.
Bytes Unattributed(const GpuSample* gpu) {
  if (gpu == nullptr) return 0;
  Bytes bytes = gpu->used.value_or(0);
  for (const GpuUser& user : gpu->users) bytes -= user.is_alive ? user.used.value_or(0) : 0;
  return bytes;
}

}  // namespace

std::vector<BusyGpu> FindBusyGpus(const DriverSample& at_start) {
  std::vector<BusyGpu> busy;
  for (const GpuSample& gpu : at_start.gpus) {
    const Bytes used =
        gpu.used.value_or(0) - (at_start.took < kBeforeRanksAllocate ? 0 : Unattributed(&gpu));
    if (gpu.is_of_job && gpu.total &&
        static_cast<double>(used) >= kMuchOfAGpu * static_cast<double>(*gpu.total))
      busy.push_back({gpu, used});
  }
  return busy;
}

ReleaseState ReleaseWait::Judge(const DriverSample& sample, const DriverSample& at_start) const {
  ReleaseState state;
  for (const GpuSample& gpu : sample.gpus) {
    for (const GpuUser& user : gpu.users) {
      if (user.was_of_job) state.held.push_back({gpu, user});
    }
    const Bytes more = Unattributed(&gpu) - Unattributed(at_start.Find(gpu.index));
    if (before_restart && gpu.is_of_job && more > kNoise)
      state.unattributed.by_gpu[gpu.index] = more;
  }
  const bool has_doubts =
      !state.unattributed.by_gpu.empty() && sample.at - began < kPatienceWithUnattributed;
  state.keeps_waiting = (!state.held.empty() || has_doubts) && sample.at < give_up_at;
  return state;
}

}  // namespace rankrun
