#include "supervisor/watch/vram_watch.h"

#include <algorithm>

#include "base/files.h"
#include "base/text.h"
#include "host/holders.h"

namespace rankrun {
namespace {

// The driver holds a lock that the job needs too while it lists processes.
constexpr Duration kIntervalWithBudget = 500ms;
constexpr Duration kInterval = 2s;
constexpr Bytes kUnexplained = 64 * kMiB;

bool IsGpuDevice(std::string_view path) {
  return path.starts_with("/dev/nvidia") || path == "/dev/dxg";
}

bool DevicesHaveUsualNames() {
  return std::ranges::any_of(ListFolder("/dev"),
                             [](const std::string& name) { return IsGpuDevice("/dev/" + name); });
}

// What may be the job's, although the driver lists it under none of the job's pids.
struct UnexplainedUse {
  Bytes under_other_pids = 0;  // the host's, or an MPS server's
  Bytes under_none = 0;
};

UnexplainedUse UnexplainedOn(const Gpu& gpu) {
  UnexplainedUse use{.under_none = gpu.used.value_or(0)};
  for (const GpuProcess& process : gpu.processes) {
    use.under_none -= process.used.value_or(0);
    if (!PidExists(process.pid) ||
        ReadProcess(process.pid).value_or(Process()).name.starts_with("nvidia-cuda-mps"))
      use.under_other_pids += process.used.value_or(0);
  }
  return use;
}

}  // namespace

void VramWatch::BeginAttempt() {
  ranks_.clear();
  known_holders_.clear();
  began_ = Clock::now();
}

std::optional<VramUse> VramWatch::UseOf(int rank) const {
  const auto found = ranks_.find(rank);
  if (found == ranks_.end()) return std::nullopt;
  VramUse use = found->second.use;
  use.bytes_per_second = found->second.history.SteadyRate();
  return use;
}

void VramWatch::CannotEnforce(const std::string& why) {
  if (!spec_.memory.has_vram_budget() || std::exchange(said_unenforced_, true)) return;
  console_.Say("--max-vram cannot be enforced: " + why);
}

// An old driver gives the host's pids, which can equal ours by chance. So the process must also
// have a GPU open, and its pid must not have been listed before the job began.
std::optional<int> VramWatch::Owner(pid_t pid, const GpuSnapshot& at_start) {
  for (const Gpu& gpu : at_start.gpus) {
    if (std::ranges::count(gpu.processes, pid, &GpuProcess::pid) > 0) return std::nullopt;
  }
  const std::optional<int> rank = rank_of_(pid);
  const std::optional<Process> process = rank ? ReadProcess(pid) : std::nullopt;
  if (!process || known_holders_.contains(process->id)) return process ? rank : std::nullopt;
  if (DevicesHaveUsualNames() &&
      std::ranges::none_of(FilesHeldBy(pid, false), IsGpuDevice, &HeldFile::path)) {
    return std::nullopt;
  }
  std::erase_if(known_holders_, [](ProcessId id) { return !IsAlive(id); });
  known_holders_.insert(process->id);
  return rank;
}

UnifiedGpuUse VramWatch::UnifiedUse(const GpuSnapshot& snapshot) const {
  UnifiedGpuUse use;
  for (const auto& [number, rank] : ranks_) use.by_rank[number] = rank.use.used;
  for (const Gpu& gpu : snapshot.gpus) {
    for (const GpuProcess& process : gpu.processes) use.by_all += process.used.value_or(0);
  }
  return use;
}

bool VramWatch::JobHasOpen(const Gpu& gpu) const {
  return gpu.minor && std::ranges::any_of(job_pids_(), [&](pid_t pid) {
           return GpuMinorsIn(FilesHeldBy(pid, false)).contains(*gpu.minor);
         });
}

// Growth on a GPU that the job has not opened is a neighbour's.
void VramWatch::ExplainMissingFigures(const GpuSnapshot& snapshot, const GpuSnapshot& at_start) {
  if (!spec_.memory.has_vram_budget() || said_unenforced_) return;
  for (const Gpu& gpu : VisibleGpus(snapshot, Lookup(spec_.environment, "CUDA_VISIBLE_DEVICES"))) {
    const auto before = std::ranges::find(at_start.gpus, gpu.index, &Gpu::index);
    const UnexplainedUse then =
        before != at_start.gpus.end() ? UnexplainedOn(*before) : UnexplainedUse();
    const UnexplainedUse now = UnexplainedOn(gpu);
    const bool is_listed = now.under_other_pids - then.under_other_pids > kUnexplained;
    if (!is_listed && now.under_none - then.under_none <= kUnexplained) continue;
    if (!JobHasOpen(gpu) && (!is_listed || DevicesHaveUsualNames())) continue;
    if (++unexplained_snapshots_ < 2) return;
    if (is_listed) {
      return CannotEnforce(
          "the driver lists GPU memory under none of the job's processes; it may give the host's "
          "pids "
          "(try --pid=host for the container), or charge it to an MPS server");
    }
    said_unenforced_ = true;
    return console_.Say(fmt::format(
        "--max-vram has no figure yet: the job has GPU {} open, and {} more is in use there under "
        "no listed process; "
        "that is a neighbour's, unless rankrun status shows no VRAM once the job trains",
        gpu.index, FormatSize(now.under_none - then.under_none)));
  }
  unexplained_snapshots_ = 0;
}

Duration VramWatch::Judge(const GpuSnapshot& snapshot, const GpuSnapshot& at_start) {
  std::map<int, Holdings> holdings;
  for (const Gpu& gpu : VisibleGpus(snapshot, Lookup(spec_.environment, "CUDA_VISIBLE_DEVICES"))) {
    if (!gpu.listing_problem.empty()) {
      CannotEnforce(fmt::format("the driver does not list the processes of GPU {} ({})", gpu.index,
                                gpu.listing_problem));
    }
  }
  for (const Gpu& gpu : snapshot.gpus) {
    for (const GpuProcess& process : gpu.processes) {
      const std::optional<int> rank = Owner(process.pid, at_start);
      if (rank && process.used) holdings[*rank][&gpu] += *process.used;
      if (rank && !process.used)
        CannotEnforce("the driver gives no figures for single processes, as under WSL");
    }
  }
  if (holdings.empty() && ranks_.empty()) ExplainMissingFigures(snapshot, at_start);

  bool needs_confirming = false;
  const bool forecasts = forecasts_.Due(Clock::now(), Clock::now() - began_);
  for (auto& [number, rank] : ranks_) {
    if (holdings.contains(number)) continue;
    rank.seen_over = false;
    rank.use.used = 0;
  }
  for (const auto& [number, held] : holdings)
    needs_confirming |= JudgeRank(number, held, forecasts);
  return needs_confirming ? 20ms : spec_.memory.has_vram_budget() ? kIntervalWithBudget : kInterval;
}

// Returns whether it is over its budget by one snapshot, and needs a second.
bool VramWatch::JudgeRank(int number, const Holdings& holdings, bool forecasts) {
  const MemorySpec& memory = spec_.memory;
  Rank& rank = ranks_.try_emplace(number, Rank{BudgetGauge(memory.recycle_share)}).first->second;
  MemoryScene scene{
      .resource = Resource::kVram, .rank = number, .recycles = memory.recycle_share > 0};
  std::vector<std::string> places;
  for (const auto& [gpu, bytes] : holdings) {
    scene.usage.own += bytes;
    places.push_back(fmt::format("{} on GPU {}", FormatSize(bytes), gpu->index));
  }
  scene.where = Join(places, "; ");
  const Bytes used = scene.usage.total();
  const Gpu& gpu = *std::ranges::max_element(holdings, {}, [](const auto& entry) {
                      return entry.second;
                    })->first;
  const Bytes budget = memory.max_vram[number].Of(gpu.total.value_or(0));
  if (memory.max_vram[number].share > 0 && (!gpu.total || !gpu.mig_uuids.empty())) {
    CannotEnforce("a percentage needs a whole GPU of known size; give a size instead");
  }
  const Instant now = Clock::now();
  rank.history.Add(now, scene.usage);
  rank.gauge.Track(rank.history.size() == 1 ? 0 : used, budget, now);

  std::optional<Bytes> limit;
  if (gpu.total && gpu.used) limit = used + *gpu.total - *gpu.used;
  const bool budget_is_nearer = budget > 0 && budget <= limit.value_or(budget);
  if (budget_is_nearer) limit = budget;
  rank.use = {used, budget, limit};
  const std::optional<Leak> leak =
      forecasts && used < limit ? rank.history.FindLeak(*limit) : std::nullopt;
  if (leak && forecasts_.Admits(*leak)) {
    report_(LeakNotice(scene, *leak,
                       budget_is_nearer ? BudgetName(Resource::kVram, budget)
                                        : fmt::format("the size of GPU {}", gpu.index)));
  }
  if (budget <= 0) return false;
  const bool was_over = std::exchange(rank.seen_over, used > budget);
  if (rank.seen_over && !was_over) return true;
  if (const std::optional<Crossing> crossing = rank.gauge.Pass(used, budget)) {
    scene.trend = rank.history.FindTrend();
    report_(EventFor(*crossing, scene, budget, memory.enforces, rank.gauge.ClimbedSteeply(now)));
  }
  return false;
}

}  // namespace rankrun
