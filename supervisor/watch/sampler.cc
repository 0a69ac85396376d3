#include "supervisor/watch/sampler.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>

#include "base/exit_codes.h"
#include "base/text.h"
#include "base/thread.h"
#include "host/ipc/claims.h"
#include "supervisor/watch/memory_watch.h"

namespace rankrun {
namespace {

// A walk lists every thread's children. Between walks, new pids are looked at one by one.
constexpr Duration kFirstWalkInterval = 10ms;
constexpr Duration kWalkInterval = 1s;
constexpr int kWalkSpacing = 1000;
constexpr pid_t kMostNewPids = 512;
constexpr Duration kCostOfNewPid = 10us;
constexpr Duration kIntervalOfBusyJournal = 100ms;
constexpr Duration kFirstSampleAfter = 100ms;
constexpr Duration kSampleInterval = 480ms;
constexpr Duration kPublishInterval = 200ms;
constexpr Duration kPidsRemembered = 1min;
constexpr Duration kShmRemembered = 5s;
// A rank notices a loader's death at its next batch, or within its loader's 5 s poll.
constexpr Duration kHelperOomRemembered = 15s;

// What the loop needs to know of a rank.
struct Followed {
  ProcessId keeper;
  pid_t leader = 0;
  int64_t oom_kills_when_well = 0;
  int64_t limit_hits_at_start = 0;
  Instant helper_oom_killed_at;
  Bytes peak = 0;
  Bytes budget = 0;
  MemoryScene scene;
};

}  // namespace

class Sampler::Worker : public std::enable_shared_from_this<Worker> {
 public:
  Worker(EventLoop& loop, const JobSpec& spec, const Janitor& janitor, MemoryPools pools,
         std::function<void(Event)> on_event, OnSamples on_samples)
      : cgroups(janitor.cgroups()),
        watch(spec.memory, spec.ranks, std::move(pools), cgroups, janitor.journal(),
              !janitor.journal_library().empty(),
              [this](const Event& event) { Post([this, event] { on_event_(event); }); }),
        loop_(loop),
        on_event_(std::move(on_event)),
        on_samples_(std::move(on_samples)),
        journal_(janitor.journal()),
        state_(janitor.state()),
        left_running_(janitor.left_running()),
        notes_gaps_(!janitor.journal_library().empty()),
        watches_for_hangs_(spec.hang_timeout > 0s) {}

  void Run() {
    std::unique_lock lock(mutex);
    // The ranks may have started, and said so, before this thread first ran.
    for (Instant next = Clock::now(); !closed;) {
      changed.wait_until(lock, next);
      if (closed || followed.empty() || Clock::now() < started_at + kFirstWalkInterval) {
        next = followed.empty() ? Clock::now() + 1h : started_at + kFirstWalkInterval;
        continue;
      }
      const std::map<int, Followed> trees =
          attempt_ != attempt || followed.size() != watch.ranks().size()
              ? followed
              : std::map<int, Followed>();
      const bool is_new_attempt = std::exchange(attempt_, attempt) != attempt;
      const bool has_budgets = !is_preflight;
      if (unified_gpu_use) watch.NoteUnifiedGpuUse(*unified_gpu_use);
      lock.unlock();
      if (is_new_attempt) {
        watch.BeginAttempt(has_budgets);
        walk_interval_ = kFirstWalkInterval;
        walk_at_ = {};
        sampled_at_ = Clock::now() - kSampleInterval + kFirstSampleAfter;
      }
      for (const auto& [rank, tree] : trees)
        watch.Follow(rank, tree.keeper, {left_running_.patterns, left_running_.tag, tree.leader});
      next = Sample();
      lock.lock();
      if (attempt_ != attempt || followed.size() != watch.ranks().size()) next = Clock::now();
    }
  }

  void NoteShm(Instant now) {
    const std::optional<ShmSpace> space = ReadShmSpace();
    if (space && (!tightest_shm || space->free <= tightest_shm->free ||
                  now - tightest_at > kShmRemembered)) {
      tightest_shm = space;
      tightest_at = now;
    }
  }

  const std::optional<RankCgroups> cgroups;
  MemoryWatch watch;  // the thread's alone, but for pools()

  std::mutex mutex;  // guards the rest
  std::condition_variable changed;
  bool closed = false;
  int attempt = 0;
  bool is_preflight = false;
  std::optional<UnifiedGpuUse> unified_gpu_use;
  Instant started_at;
  int64_t oom_kills_at_start = 0;
  std::map<int, Followed> followed;
  std::map<pid_t, Instant> seen_at;
  std::optional<ShmSpace> tightest_shm;
  Instant tightest_at;

 private:
  void Post(std::function<void()> task) {
    const std::lock_guard lock(mutex);
    if (closed) return;
    loop_.Post([self = shared_from_this(), of_attempt = attempt_, task = std::move(task)] {
      if (!self->closed && self->attempt == of_attempt) task();  // both are set on the loop
    });
  }

  void PostSamples() {
    sampled_at_ = Clock::now();
    std::map<int, RankSample> samples;
    for (const auto& [number, rank] : watch.ranks())
      samples[number] = TakeSample(rank, watch.room_per_rank(), watches_for_hangs_);
    Post([this, samples = std::move(samples)] { on_samples_(samples); });
  }

  // False if they cannot be told, or a walk is cheaper, as on a machine where others fork a lot.
  bool AdoptNewProcesses() {
    char text[16];
    const ssize_t length = pread(last_pid_file_.get(), text, sizeof text, 0);
    const pid_t last =
        ToNumber<pid_t>(Trim({text, static_cast<size_t>(std::max<ssize_t>(length, 0))}))
            .value_or(0);
    const pid_t first = std::exchange(last_pid_, last);
    if (last == 0 || last < first ||
        last - first > std::clamp<int64_t>(walk_cost_ / kCostOfNewPid, 8, kMostNewPids))
      return false;
    // The one that was last before is looked at again: it may have been only half made.
    for (pid_t pid = std::exchange(saw_new_pids_, last > first) ? first : first + 1; pid <= last;
         ++pid) {
      const std::optional<Process> process = ReadProcess(pid);
      if (!process || process->is_thread) continue;
      for (auto& [number, rank] : watch.ranks()) {
        if (rank.meter.Adopt(*process)) break;
      }
    }
    return true;
  }

  void Walk() {
    const Instant began = Clock::now();
    const Duration cpu_before = ThreadCpuTime();
    for (auto& [number, rank] : watch.ranks()) {
      rank.meter.Walk();
      if (!journal_) continue;
      std::set<JournalNote> gaps;
      ClaimObjectsOf(WithoutJournal(rank.meter.Processes(), notes_gaps_ ? &gaps : nullptr),
                     journal_->path(), number);
      for (const JournalNote gap : gaps) {
        if (noted_gaps_.insert(gap).second) NoteInJournal(journal_->path(), gap);
      }
    }
    walk_interval_ = std::min(2 * walk_interval_, kWalkInterval);
    walk_cost_ = ThreadCpuTime() - cpu_before;
    walk_at_ = began + (walk_interval_ < kWalkInterval
                            ? walk_interval_
                            : std::clamp<Duration>(walk_cost_ * kWalkSpacing, kWalkInterval, 10s));
  }

  void TendState() {
    state_->TendInBackground();
    if (!state_->was_deleted() || std::exchange(said_deleted_, true)) return;
    Post([this] {
      on_event_(event::Noticed{{.what = "had its state folder deleted",
                                .details = {{"off",
                                             "rankrun status and stacks, and this attempt's "
                                             "tracebacks and heartbeats; cleanup goes on"},
                                            {"folder", state_->folder().path()}}}});
    });
  }

  Instant Sample() {
    const bool knows_new_processes = AdoptNewProcesses();
    if (Clock::now() >= walk_at_) {
      Walk();
    } else if (!knows_new_processes) {
      for (auto& [number, rank] : watch.ranks()) rank.meter.Walk();
    }
    const size_t new_records = journal_ ? journal_->TryCatchUp() : 0;
    if (state_) TendState();
    // Read before the trees: a rank that is well after this was not among those kills.
    const bool publishes = Clock::now() - published_at_ >= kPublishInterval;
    const int64_t oom_kills = publishes ? watch.pools().OomKills() : 0;
    // With CPU times that are a second old, a rank that has begun to work would look stuck.
    const bool posts_samples = Clock::now() - sampled_at_ >= kSampleInterval;
    if (oom_kills > oom_kills_settled_ || (posts_samples && watches_for_hangs_)) {
      for (auto& [number, rank] : watch.ranks()) rank.poll_at = {};
    }
    Instant next = watch.Tick();
    if (publishes) Publish(oom_kills);
    if (oom_kills_seen_ > oom_kills_settled_)
      next = std::min(next, published_at_ + kPublishInterval);
    if (posts_samples) PostSamples();
    if (watches_for_hangs_) next = std::min(next, sampled_at_ + kSampleInterval);
    if (new_records > 64 * kKiB) next = std::min(next, Clock::now() + kIntervalOfBusyJournal);
    return std::min(next, walk_at_);
  }

  void Publish(int64_t oom_kills) {
    const std::lock_guard lock(mutex);
    const Instant now = published_at_ = Clock::now();
    // The kernel counts a kill before its victim shows it, so a count settles one round later.
    oom_kills_settled_ = std::exchange(oom_kills_seen_, oom_kills);
    if (attempt_ != attempt) return;
    for (auto& [number, rank] : watch.ranks()) {
      Followed& tree = followed.at(number);
      if (rank.meter.TakeDeath() && oom_kills > tree.oom_kills_when_well)
        tree.helper_oom_killed_at = now;
      tree.peak = rank.history.peak();
      tree.budget = rank.budget;
      for (const Process& process : rank.meter.Processes()) seen_at[process.id.pid] = now;
      if (!rank.meter.LeaderIsWell()) continue;
      tree.oom_kills_when_well = std::max(tree.oom_kills_when_well, oom_kills_settled_);
      // As it was at its largest: by the rank's end, the victim's memory is gone.
      if (const Usage usage = rank.meter.Solid(); usage.total() > tree.scene.usage.total()) {
        tree.scene = {.rank = number, .usage = usage, .trend = rank.history.FindTrend()};
      }
    }
    std::erase_if(seen_at, [&](const auto& entry) { return now - entry.second > kPidsRemembered; });
    NoteShm(now);
  }

  EventLoop& loop_;
  std::function<void(Event)> on_event_;
  OnSamples on_samples_;
  std::shared_ptr<Journal> journal_;
  std::shared_ptr<RunState> state_;
  LeftRunning left_running_;
  bool notes_gaps_;
  bool said_deleted_ = false;
  std::set<JournalNote> noted_gaps_;
  bool watches_for_hangs_;
  Instant sampled_at_;
  int attempt_ = 0;
  Duration walk_interval_{};
  Duration walk_cost_{};
  Instant walk_at_;
  Instant published_at_;
  int64_t oom_kills_seen_ = 0;
  int64_t oom_kills_settled_ = 0;
  Fd last_pid_file_{open("/proc/sys/kernel/ns_last_pid", O_RDONLY | O_CLOEXEC)};
  pid_t last_pid_ = 0;
  bool saw_new_pids_ = false;
};

Sampler::Sampler(EventLoop& loop, const JobSpec& spec, const Janitor& janitor, MemoryPools pools,
                 std::function<void(Event)> on_event, OnSamples on_samples)
    : worker_(std::make_shared<Worker>(loop, spec, janitor, std::move(pools), std::move(on_event),
                                       std::move(on_samples))) {}

Sampler::~Sampler() {
  const std::lock_guard lock(worker_->mutex);
  worker_->closed = true;
  worker_->changed.notify_all();
}

Status Sampler::Start() {
  return StartThread([worker = worker_] { worker->Run(); });
}

void Sampler::NoteUnifiedGpuUse(UnifiedGpuUse use) {
  const std::lock_guard lock(worker_->mutex);
  worker_->unified_gpu_use = std::move(use);
}

void Sampler::BeginAttempt(bool is_preflight) {
  const int64_t oom_kills = worker_->watch.pools().OomKills();
  const std::lock_guard lock(worker_->mutex);
  ++worker_->attempt;
  worker_->is_preflight = is_preflight;
  worker_->started_at = Clock::now();
  worker_->oom_kills_at_start = oom_kills;
  worker_->followed.clear();
  worker_->seen_at.clear();
}

void Sampler::Follow(int rank, ProcessId keeper, pid_t leader) {
  const int64_t limit_hits = worker_->cgroups ? worker_->cgroups->LimitHits(rank) : 0;
  const std::lock_guard lock(worker_->mutex);
  worker_->followed[rank] = {keeper, leader, worker_->oom_kills_at_start, limit_hits};
  worker_->changed.notify_all();
}

std::set<pid_t> Sampler::RecentPids() const {
  const std::lock_guard lock(worker_->mutex);
  std::set<pid_t> pids;
  for (const auto& [rank, tree] : worker_->followed) pids.insert(tree.leader);
  for (const auto& [pid, when] : worker_->seen_at) pids.insert(pid);
  return pids;
}

std::optional<ShmSpace> Sampler::TightestShm() const {
  const std::lock_guard lock(worker_->mutex);
  worker_->NoteShm(Clock::now());
  return worker_->tightest_shm;
}

void Sampler::ExplainOomKill(event::RankExited& exited) const {
  Evidence& evidence = exited.evidence;
  const bool itself = exited.status.signal == SIGKILL;
  const bool a_helper = exited.status.code == ExitCodeForSignal(SIGKILL) ||
                        Contains(evidence.traceback, "signal: Killed") ||
                        Contains(evidence.traceback, "SIGKILL");
  if ((!itself && !a_helper) || !evidence.details.empty()) return;
  std::unique_lock lock(worker_->mutex);
  const auto found = worker_->followed.find(exited.rank);
  if (found == worker_->followed.end()) return;
  const Followed tree = found->second;
  lock.unlock();

  const MemoryPools& pools = worker_->watch.pools();
  if (pools.OomKills() <= tree.oom_kills_when_well &&
      (itself || Clock::now() - tree.helper_oom_killed_at > kHelperOomRemembered)) {
    return;
  }
  const bool by_budget =
      worker_->cgroups && worker_->cgroups->LimitHits(exited.rank) > tree.limit_hits_at_start;
  const MemoryPool pool = pools.Smallest();
  evidence.kind = by_budget ? CauseKind::kRssBudget : CauseKind::kOom;
  evidence.what = by_budget ? "went over its memory budget and was killed by its cgroup"
                  : itself  ? "was killed by the kernel's OOM killer"
                            : "lost a helper process to the kernel's OOM killer";
  evidence.details = {
      {"peak", FormatSize(tree.peak) + " when last measured"},
      {"limit", by_budget ? BudgetName(Resource::kRam, tree.budget)
                          : fmt::format("{} for {}", FormatSize(pool.limit), pool.name)}};
  for (Detail& detail : Diagnose(tree.scene)) evidence.details.push_back(std::move(detail));
}

}  // namespace rankrun
