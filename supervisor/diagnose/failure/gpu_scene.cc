#include "supervisor/diagnose/failure/gpu_scene.h"

#include "base/text.h"

namespace rankrun {

namespace {

constexpr size_t kMostXidsTold = 8;

// In a container the driver lists the host's pids, and only the rank's agent knows.
const GpuSample* GpuByAgent(const PythonProcess* python, const DriverSample& sample,
                            const std::string& visible) {
  if (python == nullptr || !python->gpu) return nullptr;
  int ordinal = *python->gpu;
  if (python->visible_gpus != visible) {
    const std::vector<std::string_view> chosen = Split(python->visible_gpus, ',');
    if (!visible.empty() || ordinal >= std::ssize(chosen)) return nullptr;
    ordinal = ToNumber<int>(chosen[ordinal]).value_or(-1);
  }
  const auto gpu = std::ranges::find_if(
      sample.gpus, [&](const GpuSample& one) { return one.is_visible && one.ordinal == ordinal; });
  return gpu == sample.gpus.end() ? nullptr : &*gpu;
}

}  // namespace

void AddGpus(const NodeSnapshot& node, const DriverSample& sample, const std::string& visible,
             FailureFacts& facts) {
  // A GPU that has failed may be missing from later samples.
  if (!node.gpus_at_start || node.gpus_at_start->gpus.empty()) return;
  const DriverSample& at_start = *node.gpus_at_start;
  GpuLayout& layout = facts.gpu_layout.emplace();
  layout.visible_gpus =
      static_cast<int>(std::ranges::count(at_start.gpus, true, &GpuSample::is_visible));
  for (const Rank& rank : node.ranks()) {
    ++layout.ranks;
    const GpuSample* gpu = GpuByAgent(node.Python(rank.python), at_start, visible);
    if (gpu == nullptr) gpu = sample.GpuOf(rank.id);
    if (gpu == nullptr) continue;
    layout.ranks_by_gpu[gpu->index].insert(rank.id.rank);
    if (rank.id.row == facts.id.row) facts.own_gpu = {gpu->index, gpu->uuid, rank.id.host};
  }
  // Each instance counts as a GPU.
  if (std::ranges::any_of(at_start.gpus, &GpuSample::has_mig)) facts.gpu_layout.reset();
}

std::vector<GpuSeat> SeatsOf(const NodeSnapshot& node, std::set<int> used) {
  if (!node.gpus_at_start) return {};
  const DriverSample& at_start = *node.gpus_at_start;
  for (const Rank& rank : node.ranks()) {
    if (const GpuSample* gpu = GpuByAgent(node.Python(rank.python), at_start, node.visible_gpus))
      used.insert(gpu->index);
  }
  const std::vector<std::string_view> names = Split(node.visible_gpus, ',');
  // Once one has fallen off the bus, the others may have new numbers.
  const bool lacks_one = node.gpus.gpus.size() < at_start.gpus.size();
  std::vector<GpuSeat> seats(std::ranges::count(at_start.gpus, true, &GpuSample::is_visible));
  for (const GpuSample& gpu : at_start.gpus) {
    if (!gpu.is_visible || gpu.ordinal >= std::ssize(seats)) continue;
    const auto now = std::ranges::find(node.gpus.gpus, gpu.uuid, &GpuSample::uuid);
    const bool has_name = !node.visible_gpus.empty() && gpu.ordinal < std::ssize(names);
    seats[gpu.ordinal] = {
        gpu.index, gpu.uuid,
        lacks_one  ? gpu.uuid
        : has_name ? std::string(Trim(names[gpu.ordinal]))
                   : std::to_string(gpu.ordinal),
        // By custom, local rank N takes GPU N, and one that fails early is never seen there.
        used.contains(gpu.index) || gpu.ordinal < std::ssize(node.ranks()),
        now != node.gpus.gpus.end() && !now->has_mig && now->users.empty() &&
            now->used.value_or(0) < kIdleGpu};
  }
  return seats;
}

void AddXids(const std::vector<Xid>& xids, Cause& cause) {
  std::optional<RanksGpu> gpu;
  if (const auto* own = cause.Find<RanksGpu>()) gpu = *own;
  size_t told = 0;
  for (const Xid& xid : xids) {
    if (gpu && xid.gpu == gpu->index && xid.host == gpu->host) {
      gpu->xids.push_back(xid.number);
    } else if (++told <= kMostXidsTold) {
      cause.facts.emplace_back(xid);
    }
  }
  if (gpu) cause.Set(*gpu);
}

}  // namespace rankrun
