#include "supervisor/monitors/memory_monitor.h"

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <mutex>

#include "base/thread.h"
#include "supervisor/monitors/memory_checks.h"
#include "supervisor/policy/root_cause.h"
#include "supervisor/report/memory_diagnosis.h"
#include "supervisor/sampling/process_finder.h"

namespace rankrun {

namespace {

constexpr Duration kIntervalOfBusyJournal = 100ms;
constexpr Duration kFirstSampleAfter = 100ms;
constexpr Duration kSampleInterval = 480ms;
constexpr Duration kPublishInterval = 200ms;
constexpr Duration kPidsRemembered = 1min;
constexpr Duration kShmRemembered = 5s;

}  // namespace

// Between the loop and the thread.
struct MemoryMonitor::Shared {
  struct Orders {
    int attempt = 0;
    bool is_preflight = false;
    std::map<int, std::pair<KeeperHandle, pid_t>> trees;  // new ones, with their leaders
    std::optional<std::vector<std::pair<InnerRank, ProcessId>>> inner;  // if they have changed
    int pythons = 0;
    std::map<int, Startup> startups;
    bool samples_transfers = false;
    std::optional<UnifiedGpuUse> unified_gpu_use;
  };

  void NoteShm(Instant now) {
    const std::optional<ShmSpace> space = ReadShmSpace();
    if (space && (!tightest_shm || space->free <= tightest_shm->free ||
                  now - tightest_at > kShmRemembered)) {
      tightest_shm = space;
      tightest_at = now;
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  bool closed = false;
  Orders orders;
  bool has_news = false;
  Instant started_at;
  OomDetector oom;
  std::map<int, MemorySnapshot> largest_inner;
  std::map<pid_t, Instant> seen_at;
  std::optional<ShmSpace> tightest_shm;
  Instant tightest_at;
};

class MemoryMonitor::Worker {
 public:
  Worker(const MemoryMonitor& owner, const JobSpec& spec, const RunResources& resources,
         std::function<void(MemoryFinding)> on_finding, OnSamples on_samples)
      : shared_(owner.shared_),
        post_(owner.mailbox_.sender()),
        on_finding_(std::move(on_finding)),
        on_samples_(std::move(on_samples)),
        pools_(owner.pools_),
        state_(resources.state()),
        left_running_(resources.left_running()),
        watches_for_hangs_(spec.hang_timeout > 0s),
        finder_(resources.journal(), !resources.journal_library().empty()),
        sampler_(pools_, resources.journal(), !resources.journal_library().empty()),
        checks_(spec.memory, spec.ranks, pools_.Smallest().limit, sampler_, resources.cgroups(),
                [this](const MemoryFinding& found) { Post(on_finding_, found); }),
        inner_finder_(nullptr, false),
        inner_sampler_(pools_, resources.journal(), !resources.journal_library().empty()),
        inner_checks_(spec.memory, 1, pools_.Smallest().limit, inner_sampler_, {},
                      [this](const MemoryFinding& found) { Post(on_finding_, found); }) {
    inner_sampler_.LeaveNamedSegments();
    checks_.NarrowTo(inner_checks_);
  }

  void Run() {
    Shared& shared = *shared_;
    for (Instant next = Instant::max();;) {
      std::unique_lock lock(shared.mutex);
      shared.changed.wait_until(lock, std::min(next, Clock::now() + 1h),
                                [&] { return shared.closed || shared.has_news; });
      // A job that is over at once is not worth a look.
      shared.changed.wait_until(lock, shared.started_at + ProcessFinder::kFirstWalkInterval,
                                [&] { return shared.closed; });
      if (shared.closed) return;
      const Shared::Orders orders = shared.orders;
      shared.orders.trees.clear();
      shared.orders.inner.reset();
      shared.has_news = false;
      lock.unlock();
      Obey(orders);
      next = checks_.ranks().empty() ? Instant::max() : Round(orders.unified_gpu_use);
    }
  }

 private:
  template <typename Handler, typename News>
  void Post(const Handler& handler, News news) {
    post_([shared = shared_, attempt = attempt_, handler, news = std::move(news)] {
      if (shared->orders.attempt == attempt) handler(news);  // it is set on the loop
    });
  }

  void Obey(const Shared::Orders& orders) {
    if (std::exchange(attempt_, orders.attempt) != orders.attempt) {
      finder_.BeginAttempt();
      sampler_.BeginAttempt();
      checks_.BeginAttempt(!orders.is_preflight);
      inner_sampler_.BeginAttempt();
      inner_checks_.BeginAttempt(!orders.is_preflight);
      sampled_at_ = Clock::now() - kSampleInterval + kFirstSampleAfter;
    }
    for (const auto& [rank, tree] : orders.trees) {
      sampler_.Follow(rank, {tree.first.id, LeftRunningFor(tree.second)});
      checks_.Follow(rank, last_keeper_ = tree.first);
    }
    watches_for_hangs_ |= orders.samples_transfers;
    checks_.NotePythons(orders.pythons);
    if (orders.inner) FollowInner(*orders.inner);
    checks_.NoteStartups(orders.startups);
    inner_checks_.NoteStartups(orders.startups);
  }

  LeftRunning LeftRunningFor(pid_t leader) const {
    return {left_running_.patterns, left_running_.tag, leader};
  }

  // All are measured afresh, since a new rank may have been taken for another's helper so far.
  void FollowInner(const std::vector<std::pair<InnerRank, ProcessId>>& inner) {
    std::vector<InnerRank> ranks;
    std::set<pid_t> pids;
    for (const auto& [rank, id] : inner) pids.insert(ranks.emplace_back(rank).pid);
    inner_finder_.BeginAttempt();
    inner_sampler_.BeginAttempt();
    for (const auto& [rank, id] : inner) {
      RankMeter::Scope scope{{}, LeftRunningFor(id.pid), id, pids};
      scope.excluded.erase(id.pid);
      inner_sampler_.Follow(rank.local_rank, std::move(scope));
    }
    inner_checks_.FollowInner(ranks, last_keeper_);
  }

  // Returns when the next is due.
  Instant Round(const std::optional<UnifiedGpuUse>& unified) {
    Instant next = finder_.Update(sampler_.meters());
    if (state_ && TendState() > 64 * kKiB)
      next = std::min(next, Clock::now() + kIntervalOfBusyJournal);
    // Read before the trees: a rank that is well after this was not among those kills.
    const bool publishes = Clock::now() - published_at_ >= kPublishInterval;
    if (publishes) oom_kills_ = pools_.OomKills();
    const bool posts_samples = Clock::now() - sampled_at_ >= kSampleInterval;
    // With CPU times that are a second old, a rank that has begun to work would look stuck.
    const bool samples_all =
        (publishes && !OomIsSettled()) || (posts_samples && watches_for_hangs_);
    if (!inner_checks_.ranks().empty()) {
      next = std::min(next, inner_finder_.Update(inner_sampler_.meters()));
      next = std::min(next, inner_checks_.Run(true, {}));
    }
    next = std::min(next, checks_.Run(samples_all, unified));
    if (publishes) Publish();
    if (posts_samples) PostSamples();
    if (!OomIsSettled()) next = std::min(next, published_at_ + kPublishInterval);
    return watches_for_hangs_ ? std::min(next, sampled_at_ + kSampleInterval) : next;
  }

  // Returns how much was new in the journal.
  size_t TendState() {
    const size_t new_records = state_->journal().TryCatchUp();
    state_->TendInBackground();
    if (state_->was_deleted() && !std::exchange(said_deleted_, true))
      Post(on_finding_, DescribeDeletedState(state_->folder().path()));
    return new_records;
  }

  bool OomIsSettled() {
    const std::lock_guard lock(shared_->mutex);
    return shared_->oom.IsSettled(oom_kills_);
  }

  void Publish() {
    Shared& shared = *shared_;
    const std::lock_guard lock(shared.mutex);
    const Instant now = published_at_ = Clock::now();
    shared.oom.NoteKills(oom_kills_);
    if (shared.orders.attempt != attempt_) return;
    for (auto& [rank, meter] : sampler_.meters()) {
      shared.oom.Observe(checks_.ranks().at(rank), meter.LeaderIsWell(), meter.TakeDeath());
      for (const Process& process : meter.Processes()) {
        if (process.id.pid != meter.leader()) shared.seen_at[process.id.pid] = now;
      }
    }
    for (const auto& [number, rank] : inner_checks_.ranks()) {
      MemorySnapshot& largest = shared.largest_inner[number];
      if (rank.total() > largest.usage.total() || largest.inner != rank.inner)
        largest = rank.Snapshot();
    }
    std::erase_if(shared.seen_at,
                  [&](const auto& entry) { return entry.second < now - kPidsRemembered; });
    shared.NoteShm(now);
  }

  void PostSamples() {
    sampled_at_ = Clock::now();
    Samples samples;
    for (const auto& [rank, memory] : checks_.ranks())
      samples.slots[rank] = {sampler_.SampleActivity(rank, watches_for_hangs_),
                             checks_.OutlookOf(rank)};
    for (const auto& [rank, memory] : inner_checks_.ranks())
      samples.inner[rank] = {inner_sampler_.SampleActivity(rank, watches_for_hangs_),
                             inner_checks_.OutlookOf(rank)};
    Post(on_samples_, std::move(samples));
  }

  std::shared_ptr<Shared> shared_;
  Mailbox::Sender post_;
  std::function<void(MemoryFinding)> on_finding_;
  OnSamples on_samples_;
  MemoryPools pools_;
  std::shared_ptr<RunState> state_;
  LeftRunning left_running_;
  bool watches_for_hangs_;
  ProcessFinder finder_;
  TreeSampler sampler_;
  MemoryChecks checks_;
  ProcessFinder inner_finder_;
  TreeSampler inner_sampler_;
  MemoryChecks inner_checks_;
  KeeperHandle last_keeper_;
  int attempt_ = 0;
  bool said_deleted_ = false;
  Instant sampled_at_;
  Instant published_at_;
  int64_t oom_kills_ = 0;
};

MemoryMonitor::MemoryMonitor(EventLoop& loop, const JobSpec& spec, const RunResources& resources,
                             MemoryPools pools, std::function<void(MemoryFinding)> on_finding,
                             OnSamples on_samples)
    : mailbox_(loop),
      pools_(std::move(pools)),
      cgroups_(resources.cgroups()),
      shared_(std::make_shared<Shared>()),
      worker_(std::make_shared<Worker>(*this, spec, resources, std::move(on_finding),
                                       std::move(on_samples))) {}

MemoryMonitor::~MemoryMonitor() {
  const std::lock_guard lock(shared_->mutex);
  shared_->closed = true;
  shared_->changed.notify_all();
}

Status MemoryMonitor::Start() {
  return StartThread([worker = worker_] { worker->Run(); });
}

void MemoryMonitor::NoteUnifiedGpuUse(UnifiedGpuUse use) {
  const std::lock_guard lock(shared_->mutex);
  shared_->orders.unified_gpu_use = std::move(use);
}

void MemoryMonitor::BeginAttempt(bool is_preflight) {
  oom_kills_at_start_ = pools_.OomKills();
  const std::lock_guard lock(shared_->mutex);
  ++shared_->orders.attempt;
  shared_->orders.is_preflight = is_preflight;
  shared_->orders.trees.clear();
  shared_->orders.inner.reset();
  shared_->orders.pythons = 0;
  shared_->orders.startups.clear();
  shared_->started_at = Clock::now();
  shared_->seen_at.clear();
}

void MemoryMonitor::Follow(int rank, KeeperHandle keeper, pid_t leader) {
  const OomCounts at_start{oom_kills_at_start_, cgroups_ ? cgroups_->LimitHits(rank) : 0};
  const std::lock_guard lock(shared_->mutex);
  shared_->oom.Follow(rank, at_start);
  shared_->orders.trees[rank] = {std::move(keeper), leader};
  shared_->seen_at[leader] = Instant::max();
  shared_->has_news = true;
  shared_->changed.notify_all();
}

void MemoryMonitor::FollowInner(std::vector<std::pair<InnerRank, ProcessId>> ranks, int pythons) {
  const std::lock_guard lock(shared_->mutex);
  if (ranks != followed_inner_) shared_->orders.inner = followed_inner_ = std::move(ranks);
  shared_->has_news |=
      std::exchange(shared_->orders.pythons, pythons) != pythons || shared_->orders.inner;
  if (shared_->has_news) shared_->changed.notify_all();
}

void MemoryMonitor::NoteStartups(const std::map<int, Startup>& by_slot) {
  const std::lock_guard lock(shared_->mutex);
  shared_->orders.startups = by_slot;
}

void MemoryMonitor::SampleTransfers() {
  const std::lock_guard lock(shared_->mutex);
  shared_->orders.samples_transfers = shared_->has_news = true;
  shared_->changed.notify_all();
}

std::set<pid_t> MemoryMonitor::RecentPids() const {
  const std::lock_guard lock(shared_->mutex);
  std::set<pid_t> pids;
  for (const auto& [pid, when] : shared_->seen_at) pids.insert(pid);
  return pids;
}

std::optional<ShmSpace> MemoryMonitor::TightestShm() const {
  const std::lock_guard lock(shared_->mutex);
  shared_->NoteShm(Clock::now());
  return shared_->tightest_shm;
}

void MemoryMonitor::ExplainOomKill(event::RankExited& exited, const Annotator& annotate) const {
  const std::optional<InnerFailure>& inner = exited.evidence.inner;
  const bool vanished = inner && !inner->status && exited.evidence.traceback.empty();
  const bool itself =
      vanished || (inner ? inner->status.value_or(ExitStatus()) : exited.status).signal == SIGKILL;
  if ((!itself && !SaysHelperWasKilled(exited)) || !exited.evidence.details.empty()) return;
  const OomCounts counts{pools_.OomKills(), cgroups_ ? cgroups_->LimitHits(exited.rank) : 0};
  const MemoryPool smallest = pools_.Smallest();
  const std::lock_guard lock(shared_->mutex);
  std::optional<OomKill> kill =
      shared_->oom.Attribute(exited.rank, !itself || inner, counts, Clock::now());
  if (!kill) return;
  kill->of_helper = !itself;
  if (inner)
    kill->peak = (kill->largest = shared_->largest_inner[inner->rank.local_rank]).usage.total();
  annotate(kill->largest);
  AddOomKill(*kill, {.name = smallest.name, .limit = smallest.limit}, exited.evidence);
}

}  // namespace rankrun
