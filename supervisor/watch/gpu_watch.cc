#include "supervisor/watch/gpu_watch.h"

#include <algorithm>

#include "base/files.h"
#include "base/text.h"
#include "host/holders.h"
#include "host/net.h"
#include "supervisor/watch/xid.h"

namespace rankrun {
namespace {

// A question that has been open for this long is not waited for.
constexpr Duration kAnswerPatience = 1s;
constexpr Duration kProbeDelay = 200ms;
constexpr Duration kOverdueAfter = 5s;
constexpr Duration kFirstAnswerPatience = 300ms;
constexpr Duration kPatienceWithUnattributed = 5s;
// No rank has reached a GPU by then, so all that is in use is someone else's.
constexpr Duration kBeforeRanksAllocate = 2s;
constexpr double kMuchOfAGpu = 0.15;
constexpr int kProbeDeathsWorthSaying = 3;
constexpr size_t kMostXids = 8;
constexpr Bytes kNoise = 256 * kMiB;

bool DriverIsLikely(const Environment& environment) {
  const std::string folders = Lookup(environment, "LD_LIBRARY_PATH").value_or("");
  return Exists("/dev/nvidiactl") || Exists("/dev/dxg") || Exists("/dev/nvmap") ||
         std::ranges::any_of(Split(folders, ':'), [](std::string_view folder) {
           return Exists(fmt::format("{}/libnvidia-ml.so.1", folder));
         });
}

// Memory that no living process of this PID namespace accounts for.
Bytes Unattributed(const Gpu& gpu) {
  Bytes bytes = gpu.used.value_or(0);
  for (const GpuProcess& process : gpu.processes) {
    if (PidExists(process.pid)) bytes -= process.used.value_or(0);
  }
  return bytes;
}

std::string DescribeUser(const Gpu& gpu) {
  const auto largest = std::ranges::max_element(gpu.processes, {}, &GpuProcess::used);
  if (largest == gpu.processes.end()) return "a process that the driver does not list";
  const std::optional<Process> process = ReadProcess(largest->pid);
  const std::string name =
      process ? DescribeProcess(*process) : fmt::format("pid {}", largest->pid);
  return JoinSome({name}, gpu.processes.size());
}

// A dead process's memory stays allocated while anything has the device file that it opened.
std::string DescribeDeviceHolders(const Gpu& gpu) {
  std::vector<std::string> holders;
  for (const pid_t pid : gpu.minor ? AllPids() : std::vector<pid_t>()) {
    if (!GpuMinorsIn(FilesHeldBy(pid, false)).contains(*gpu.minor)) continue;
    const std::optional<Process> process = ReadProcess(pid);
    if (process && process->name != GpuProbe::kRole) holders.push_back(DescribeProcess(*process));
  }
  if (holders.empty()) return {};
  return fmt::format("; /dev/nvidia{} is open in {}", *gpu.minor,
                     JoinSome(holders, holders.size()));
}

}  // namespace

GpuWatch::GpuWatch(EventLoop& loop, const JobSpec& spec, Console& console,
                   std::function<std::set<pid_t>()> job_pids, VramWatch vram,
                   std::function<void(UnifiedGpuUse)> on_unified_memory)
    : loop_(loop),
      spec_(spec),
      console_(console),
      job_pids_(std::move(job_pids)),
      vram_(std::move(vram)),
      on_unified_memory_(std::move(on_unified_memory)),
      ask_again_(loop, [this] { Ask(); }),
      stop_waiting_(loop, [this] { FinishRelease(); }),
      overdue_(loop, [this] { vram_.CannotEnforce("the NVIDIA driver does not answer"); }) {
  // A job without a GPU in sight is not kept waiting for the answer.
  DriverIsLikely(spec.environment) || spec.memory.has_vram_budget()
      ? StartProbe()
      : start_probe_.SetAfter(kProbeDelay);
}

void GpuWatch::StartProbe() {
  Result<GpuProbe> probe = GpuProbe::Start(spec_.environment);
  if (!probe) return ReplaceProbe(probe.error().message);
  probe_.emplace(std::move(*probe));
  answers_.emplace(loop_, probe_->fd(), [this] { OnAnswer(); });
  Ask();
}

// It may have been the OOM killer's or a stray pkill's victim. One that keeps dying is tried less
// often.
void GpuWatch::ReplaceProbe(const std::string& problem) {
  answers_.reset();
  probe_.reset();
  asked_at_.reset();
  overdue_.Cancel();
  if (++probe_deaths_ == kProbeDeathsWorthSaying) vram_.CannotEnforce(problem);
  start_probe_.SetAfter(probe_deaths_ < kProbeDeathsWorthSaying ? 0s
                                                                : std::min(probe_deaths_, 60) * 1s);
}

void GpuWatch::BeginAttempt(bool is_preflight) {
  is_preflight_ = is_preflight;
  vram_.BeginAttempt();
  xids_.clear();
  if (first_) Ask();
}

void GpuWatch::Ask() {
  if (!probe_) return;
  if (!asked_at_) {
    probe_->Ask();
    asked_at_ = Clock::now();
    overdue_.SetAfter(kOverdueAfter);
  }
  if (release_) stop_waiting_.SetAt(*asked_at_ + (first_ ? kAnswerPatience : kFirstAnswerPatience));
}

void GpuWatch::OnAnswer() {
  const std::optional<GpuSnapshot> snapshot = probe_->Take();
  if (!snapshot) return;
  if (snapshot->probe_died) return ReplaceProbe(snapshot->problem);
  probe_deaths_ = 0;
  if (!first_) OnFirstSnapshot(*snapshot);
  NoteXids(snapshot->xids);
  const Instant asked_at = std::exchange(asked_at_, std::nullopt).value_or(Instant());
  overdue_.Cancel();
  if (snapshot->gpus.empty()) {
    vram_.CannotEnforce(snapshot->problem);
    answers_.reset();
    probe_.reset();
    if (release_) FinishRelease();
  } else if (release_) {
    asked_at >= release_->began ? CheckRelease(*snapshot) : Ask();
  } else if (!is_preflight_) {  // which fills the GPU on purpose
    ask_again_.SetAfter(vram_.Judge(*snapshot, *first_));
  }
  if (snapshot->has_unified_memory) on_unified_memory_(vram_.UnifiedUse(*snapshot));
}

void GpuWatch::NoteXids(const std::vector<XidEvent>& xids) {
  for (const XidEvent& xid : xids) {
    // By the first snapshot, since a GPU that has failed may be missing from later ones.
    const bool is_ours = std::ranges::count(GpusOfJob(*first_), xid.gpu, &Gpu::index) > 0;
    const std::optional<std::string> text = DescribeXid(xid.number, xid.gpu, HostName());
    if (!is_ours || !text || xids_.size() >= kMostXids || std::ranges::count(xids_, *text) > 0)
      continue;
    xids_.push_back(*text);
    if (!release_) console_.Say(*text);
  }
}

void GpuWatch::OnFirstSnapshot(const GpuSnapshot& snapshot) {
  first_ = snapshot;
  if (snapshot.gpus.empty()) return;
  const std::set<pid_t> ours = job_pids_();
  for (Gpu& gpu : first_->gpus) {
    std::erase_if(gpu.processes, [&](const GpuProcess& process) {
      if (ours.contains(process.pid) && gpu.used) *gpu.used -= process.used.value_or(0);
      return ours.contains(process.pid);
    });
  }
  const bool came_in_time = asked_at_ && Clock::now() - *asked_at_ < kBeforeRanksAllocate;
  for (const Gpu& gpu : GpusOfJob(*first_)) {
    const Bytes used = gpu.used.value_or(0) - (came_in_time ? 0 : Unattributed(gpu));
    if (!gpu.total || static_cast<double>(used) < kMuchOfAGpu * static_cast<double>(*gpu.total))
      continue;
    console_.Say(fmt::format("GPU {} already has {} of {} in use, by {}", gpu.index,
                             FormatSize(used), FormatSize(*gpu.total), DescribeUser(gpu)));
  }
}

// By custom, local rank N takes visible GPU N.
std::vector<Gpu> GpuWatch::GpusOfJob(const GpuSnapshot& snapshot) const {
  std::vector<Gpu> gpus = VisibleGpus(snapshot, Lookup(spec_.environment, "CUDA_VISIBLE_DEVICES"));
  if (spec_.has_ranks && std::ssize(gpus) > spec_.ranks) gpus.resize(spec_.ranks);
  return gpus;
}

void GpuWatch::AwaitRelease(Duration patience, bool before_restart,
                            std::function<void(std::vector<std::string>)> then) {
  if (!probe_) return then({});
  release_ = {Clock::now(), Clock::now() + patience, before_restart, std::move(then)};
  Ask();
}

void GpuWatch::Hurry(Duration patience) {
  if (!release_) return;
  release_->give_up_at = std::min(release_->give_up_at, Clock::now() + patience);
  release_->before_restart = false;
}

std::vector<std::string> GpuWatch::HeldByJob(const GpuSnapshot& snapshot) const {
  std::vector<std::string> held;
  std::set<pid_t> ours = job_pids_();
  // An old driver gives the host's pids, which can equal a container's by chance.
  for (const Gpu& gpu : first_->gpus) {
    for (const GpuProcess& process : gpu.processes) ours.erase(process.pid);
  }
  for (const Gpu& gpu : snapshot.gpus) {
    for (const GpuProcess& process : gpu.processes) {
      // One that lives is a survivor and named as that, or a stranger with a reused pid.
      if (!ours.contains(process.pid) || PidExists(process.pid)) continue;
      held.push_back(
          fmt::format("pid {} is dead but still holds {} on GPU {}{}", process.pid,
                      process.used ? FormatSize(*process.used) : "memory", gpu.index,
                      Clock::now() >= release_->give_up_at ? DescribeDeviceHolders(gpu) : ""));
    }
  }
  return held;
}

void GpuWatch::CheckRelease(const GpuSnapshot& snapshot) {
  const Instant now = Clock::now();
  release_->held = HeldByJob(snapshot);
  std::vector<std::string> doubts;
  for (const Gpu& gpu : release_->before_restart ? GpusOfJob(snapshot) : std::vector<Gpu>()) {
    const auto before = std::ranges::find(first_->gpus, gpu.index, &Gpu::index);
    const Bytes more =
        Unattributed(gpu) - (before == first_->gpus.end() ? 0 : Unattributed(*before));
    if (more > kNoise) doubts.push_back(fmt::format("{} on GPU {}", FormatSize(more), gpu.index));
  }
  const bool waits = !release_->held.empty() ||
                     (!doubts.empty() && now - release_->began < kPatienceWithUnattributed);
  if (waits && now < release_->give_up_at) {
    stop_waiting_.Cancel();
    ask_again_.SetAfter(50ms);
    return;
  }
  if (release_->held.empty() && !doubts.empty()) {
    console_.Say(
        fmt::format("more GPU memory is in use than at the start ({}), and the driver "
                    "does not say whose it is",
                    Join(doubts, ", ")));
  }
  FinishRelease();
}

void GpuWatch::FinishRelease() {
  if (!first_) vram_.CannotEnforce("the NVIDIA driver has not answered");
  stop_waiting_.Cancel();
  ask_again_.Cancel();
  Release release = std::exchange(release_, std::nullopt).value();
  release.then(std::move(release.held));
}

}  // namespace rankrun
