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
