#include "supervisor/monitors/gpu_monitor.h"

#include <algorithm>

#include "base/files.h"
#include "base/text.h"
#include "host/net/net.h"
#include "supervisor/report/gpu_messages.h"
#include "supervisor/report/memory_diagnosis.h"

namespace rankrun {

namespace {

// A question that has been open for this long is not waited for.
constexpr Duration kAnswerPatience = 1s;
constexpr Duration kFirstAnswerPatience = 300ms;
constexpr Duration kProbeDelay = 200ms;
constexpr Duration kOverdueAfter = 5s;
constexpr int kProbeDeathsWorthSaying = 3;
constexpr size_t kMostXids = 8;

bool DriverIsLikely(const Environment& environment) {
  const std::string folders = Lookup(environment, "LD_LIBRARY_PATH").value_or("");
  return Exists("/dev/nvidiactl") || Exists("/dev/dxg") || Exists("/dev/nvmap") ||
         std::ranges::any_of(Split(folders, ':'), [](std::string_view folder) {
           return Exists(fmt::format("{}/libnvidia-ml.so.1", folder));
         });
}

VramDetector DetectorFor(const MemorySpec& memory, bool of_inner_ranks) {
  return {memory.per_inner_rank == of_inner_ranks ? memory.max_vram : PerRank<Amount>(),
          memory.recycle_share, memory.enforces, Clock::now()};
}

}  // namespace

GpuMonitor::GpuMonitor(EventLoop& loop, const JobSpec& spec, Console& console, Handlers handlers)
    : loop_(loop),
      environment_(spec.environment),
      console_(console),
      handlers_(std::move(handlers)),
      sampler_({Lookup(environment_, "CUDA_VISIBLE_DEVICES"),
                spec.has_ranks ? spec.ranks : SIZE_MAX, handlers_.rank_of, handlers_.job_pids}),
      vram_(DetectorFor(spec.memory, false)),
      inner_vram_(DetectorFor(spec.memory, true)),
      per_inner_rank_(spec.memory.per_inner_rank) {
  // A job without a GPU in sight is not kept waiting for the answer.
  DriverIsLikely(environment_) || spec.memory.has_vram_budget()
      ? StartProbe()
      : start_probe_.SetAfter(kProbeDelay);
}

void GpuMonitor::StartProbe() {
  Result<GpuProbe> probe = GpuProbe::Start(environment_);
  if (!probe) return ReplaceProbe(probe.error().message);
  probe_.emplace(std::move(*probe));
  answers_.emplace(loop_, probe_->fd(), [this] { OnAnswer(); });
  Ask();
}

// It may have been the OOM killer's or a stray pkill's victim. One that keeps dying is tried less
// often.
void GpuMonitor::ReplaceProbe(const std::string& problem) {
  answers_.reset();
  probe_.reset();
  asked_at_.reset();
  overdue_.Cancel();
  if (++probe_deaths_ == kProbeDeathsWorthSaying)
    CannotEnforce({VramUnenforced::Reason::kNoDriver, problem});
  start_probe_.SetAfter(probe_deaths_ < kProbeDeathsWorthSaying ? 0s
                                                                : std::min(probe_deaths_, 60) * 1s);
}

void GpuMonitor::BeginAttempt(bool is_preflight) {
  is_preflight_ = is_preflight;
  vram_.BeginAttempt(Clock::now());
  inner_vram_.BeginAttempt(Clock::now());
  xids_.clear();
  startups_.clear();
  if (sampler_.at_start()) Ask();
}

void GpuMonitor::Ask() {
  if (!probe_) return;
  if (!asked_at_) {
    probe_->Ask();
    asked_at_ = Clock::now();
    overdue_.SetAfter(kOverdueAfter);
  }
  if (release_)
    stop_waiting_.SetAt(*asked_at_ +
                        (sampler_.at_start() ? kAnswerPatience : kFirstAnswerPatience));
}

void GpuMonitor::OnAnswer() {
  const std::optional<GpuSnapshot> snapshot = probe_->Take();
  if (!snapshot) return;
  if (snapshot->probe_died) return ReplaceProbe(snapshot->problem);
  probe_deaths_ = 0;
  overdue_.Cancel();
  const Instant asked_at = std::exchange(asked_at_, std::nullopt).value_or(Instant());
  const bool is_first = !sampler_.at_start();
  const DriverSample sample = sampler_.Sample(*snapshot);
  latest_ = sample;
  next_sample_.Prompt();
  if (is_first) SayBusyGpus(sample.at - asked_at);
  NoteXids(snapshot->xids);
  if (sample.gpus.empty()) {
    CannotEnforce({VramUnenforced::Reason::kNoDriver, snapshot->problem});
    answers_.reset();
    probe_.reset();
    if (release_) FinishRelease();
  } else if (release_) {
    asked_at >= release_->wait.began ? CheckRelease(sample) : Ask();
  } else if (!is_preflight_) {  // which fills the GPU on purpose
    CheckVram(sample);
  }
  if (!snapshot->has_unified_memory) return;
  UnifiedGpuUse use{Outlooks()};
  for (const GpuSample& gpu : sample.gpus) {
    for (const GpuUser& user : gpu.users) use.by_all += user.used.value_or(0);
  }
  handlers_.unified_memory(std::move(use));
}

void GpuMonitor::CheckVram(DriverSample sample) {
  const auto observe = [&](VramDetector& detector) {
    return detector.Observe(sample, *sampler_.at_start(),
                            [this](int gpu) { return sampler_.JobHasOpen(gpu); });
  };
  for (const auto& [slot, startup] : startups_) vram_.NoteStartup(slot, startup);
  std::vector<VramDetector::Finding> findings = observe(vram_);
  std::map<int, InnerRank> inner;
  std::vector<GpuUser*> others;
  for (GpuSample& gpu : sample.gpus) {
    for (GpuUser& user : gpu.users) {
      const std::optional<InnerRank> rank =
          user.rank ? handlers_.inner_rank_of(user.pid) : std::nullopt;
      if (rank) user.rank = (inner[rank->local_rank] = *rank).local_rank;
      if (rank) inner_vram_.NoteStartup(rank->local_rank, startups_[0]);
      if (!rank) others.push_back(&user);
    }
  }
  // A command that has started no ranks is its own.
  for (GpuUser* user : others) user->rank = inner.empty() ? user->rank : std::nullopt;
  if (!inner.empty() || per_inner_rank_) {
    std::erase_if(findings, [](const auto& one) {
      return std::holds_alternative<LeakFound>(one) &&
             std::get<LeakFound>(one).limit == LeakFound::Limit::kGpu;
    });
    for (VramDetector::Finding& finding : observe(inner_vram_)) {
      std::visit(Overloaded{[](VramUnenforced&) {},
                            [&](auto& of_rank) {
                              if (inner.contains(of_rank.snapshot.rank))
                                of_rank.snapshot.inner = inner.at(of_rank.snapshot.rank);
                            }},
                 finding);
      findings.push_back(std::move(finding));
    }
  }
  Report(findings);
  ask_again_.SetAfter(std::min(vram_.NextInterval(), inner_vram_.NextInterval()));
}

void GpuMonitor::Report(const std::vector<VramDetector::Finding>& findings) {
  for (const VramDetector::Finding& finding : findings) {
    std::visit(Overloaded{[&](const VramUnenforced& why) { console_.Say(Describe(why)); },
                          [&](const auto& of_rank) { handlers_.finding(of_rank); }},
               finding);
  }
}

void GpuMonitor::SayBusyGpus(Duration answer_took) {
  for (const auto& [index, used] : FindBusyGpus(*sampler_.at_start(), answer_took)) {
    const GpuSample& gpu = *sampler_.at_start()->Find(index);
    const pid_t largest =
        gpu.users.empty() ? 0 : std::ranges::max(gpu.users, {}, &GpuUser::used).pid;
    const std::optional<Process> process = ReadProcess(largest);
    console_.Say(DescribeBusyGpu(
        gpu, used, process ? DescribeProcess(*process) : fmt::format("pid {}", largest)));
  }
}

void GpuMonitor::NoteXids(const std::vector<XidEvent>& xids) {
  for (const XidEvent& xid : xids) {
    // By the first sample, since a GPU that has failed may be missing from later ones.
    const GpuSample* gpu = sampler_.at_start()->Find(xid.gpu);
    const std::optional<std::string> text = DescribeXid(xid.number, xid.gpu, HostName());
    if (gpu == nullptr || !gpu->is_of_job || !text || xids_.size() >= kMostXids ||
        std::ranges::count(xids_, *text) > 0)
      continue;
    xids_.push_back(*text);
    if (!release_) console_.Say(*text);
  }
}

void GpuMonitor::SampleNow(std::function<void(const DriverSample&)> then) {
  Ask();
  const Instant asked_at = Clock::now();
  next_sample_.Await(
      [this, asked_at] {
        return !probe_ || latest_.at > asked_at || Clock::now() > asked_at + kAnswerPatience;
      },
      [this, before = latest_, then = std::move(then)] {
        DriverSample sample = latest_;
        for (GpuSample& gpu : sample.gpus) {
          const GpuSample* earlier = before.Find(gpu.index);
          for (const GpuUser& user : earlier != nullptr ? earlier->users : std::vector<GpuUser>()) {
            const auto same = std::ranges::find(gpu.users, user.pid, &GpuUser::pid);
            if (same == gpu.users.end())
              gpu.users.push_back(user);
            else if (!same->rank)
              same->rank = user.rank;
          }
        }
        then(sample);
      });
}

void GpuMonitor::AwaitRelease(Duration patience, bool before_restart, OnRelease then) {
  if (!probe_) return then({});
  release_ = {{Clock::now(), Clock::now() + patience, before_restart}, std::move(then)};
  Ask();
}

void GpuMonitor::Hurry(Duration patience) {
  if (!release_) return;
  release_->wait.give_up_at = std::min(release_->wait.give_up_at, Clock::now() + patience);
  release_->wait.before_restart = false;
}

void GpuMonitor::CheckRelease(const DriverSample& sample) {
  const ReleaseState& state = release_->state = release_->wait.Judge(sample, *sampler_.at_start());
  if (state.keeps_waiting) {
    stop_waiting_.Cancel();
    return ask_again_.SetAfter(50ms);
  }
  if (state.held.empty() && !state.unattributed.empty())
    console_.Say(DescribeUnattributed(state.unattributed));
  FinishRelease();
}

void GpuMonitor::FinishRelease() {
  if (!sampler_.at_start()) CannotEnforce({VramUnenforced::Reason::kNeverAnswered});
  stop_waiting_.Cancel();
  ask_again_.Cancel();
  const Release release = std::exchange(release_, std::nullopt).value();
  std::vector<std::string> lines;
  for (const HeldGpuMemory& held : release.state.held)
    lines.push_back(
        Describe(held, sampler_.MinorOf(held.gpu).value_or(0), sampler_.DeviceHolders(held.gpu)));
  release.then(std::move(lines));
}

}  // namespace rankrun
