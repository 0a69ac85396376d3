#include "supervisor/observe/memory/memory_sampler.h"

#include <condition_variable>

#include "base/thread.h"
#include "supervisor/diagnose/memory/oom.h"
#include "supervisor/observe/memory/process_finder.h"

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
struct MemorySampler::Shared {
  void NoteShm(Instant now) {
    const std::optional<ShmSpace> space = ReadShmSpace();
    if (space && (!tightest_shm || space->free <= tightest_shm->free ||
                  now - tightest_at > kShmRemembered)) {
      tightest_shm = {space->size, space->free};
      tightest_at = now;
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  bool closed = false;
  Orders orders;
  bool has_new_orders = false;
  std::optional<UnifiedGpuUse> unified_gpu_use;
  Instant started_at;
  OomDetector oom;
  std::map<pid_t, Instant> seen_at;
  std::optional<ShmUse> tightest_shm;
  Instant tightest_at;
};

class MemorySampler::Worker {
 public:
  Worker(const MemorySampler& owner, const JobSpec& spec, const RunResources& resources,
         OnNews on_news)
      : shared_(owner.shared_),
        post_(owner.mailbox_.sender()),
        on_news_(std::move(on_news)),
        pools_(owner.pools_),
        state_(resources.state()),
        left_running_(resources.left_running()),
        finder_(resources.journal(), !resources.journal_library().empty()),
        sampler_(pools_, resources.journal(), !resources.journal_library().empty()),
        checks_(spec.memory, spec.ranks, pools_.Smallest().limit, sampler_, resources.cgroups(),
                [this](News news) { Post(std::move(news)); }) {}

  void Run() {
    Shared& shared = *shared_;
    for (Instant next = Instant::max();;) {
      std::unique_lock lock(shared.mutex);
      shared.changed.wait_until(lock, std::min(next, Clock::now() + 1h),
                                [&] { return shared.closed || shared.has_new_orders; });
      // A job that is over at once is not worth a look.
      shared.changed.wait_until(lock, shared.started_at + ProcessFinder::kFirstWalkInterval,
                                [&] { return shared.closed; });
      if (shared.closed) return;
      const auto orders =
          std::exchange(shared.has_new_orders, false) ? std::optional(shared.orders) : std::nullopt;
      const std::optional<UnifiedGpuUse> unified = shared.unified_gpu_use;
      lock.unlock();
      if (orders) Obey(*orders);
      next = orders_.ranks.empty() ? Instant::max() : Round(unified);
    }
  }

 private:
  void Post(News news) {
    Samples samples;
    // A budget may be crossed before the first sample, and what follows depends on the handlers.
    if (news.Get<news::RanksSampled>() || news.Get<BudgetCrossed>()) {
      for (const WatchedRank& rank : orders_.ranks)
        samples[rank.id.row] = {sampler_.SampleActivity(rank.id.row, orders_.counts_transfers),
                                checks_.OutlookOf(rank.id.row)};
    }
    post_([shared = shared_, round = orders_.round, on_news = on_news_, samples,
           news = std::move(news)] {
      if (shared->orders.round == round) on_news(samples, news);  // it is set on the loop
    });
  }

  void Obey(const Orders& orders) {
    if (orders.round != orders_.round) {
      finder_.BeginAttempt();
      sampler_.BeginAttempt();
      checks_.BeginAttempt(orders.has_budgets);
      inner_roots_.clear();
      sampled_at_ = Clock::now() - kSampleInterval + kFirstSampleAfter;
    }
    orders_ = orders;
    std::map<int, ProcessId> inner_roots;
    std::set<pid_t> inner_pids;
    for (const WatchedRank& rank : orders.ranks) {
      if (!rank.id.is_tree()) inner_pids.insert((inner_roots[rank.id.row] = rank.root).pid);
    }
    // All are measured afresh, since a new rank may have been taken for another's helper so far.
    if (std::exchange(inner_roots_, inner_roots) != inner_roots)
      std::erase_if(sampler_.meters(),
                    [](const auto& entry) { return !entry.second.is_of_keeper(); });
    for (const auto& [id, root, startup, keeper] : orders.ranks) {
      if (sampler_.meters().contains(id.row)) continue;
      const LeftRunning left_running{left_running_.patterns, left_running_.tag, id.pid};
      std::set<pid_t> others = inner_pids;
      others.erase(id.pid);
      sampler_.Follow(id.row, id.is_tree() ? RankMeter::Scope{root, left_running}
                                           : RankMeter::Scope{{}, left_running, root, others});
    }
    checks_.Watch(orders.ranks, orders.pythons);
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
    next = std::min(next, checks_.Run(posts_samples || (publishes && !OomIsSettled()), unified));
    if (publishes) Publish();
    if (posts_samples) {
      sampled_at_ = Clock::now();
      Post(news::RanksSampled{});
    }
    if (!OomIsSettled()) next = std::min(next, published_at_ + kPublishInterval);
    return orders_.counts_transfers ? std::min(next, sampled_at_ + kSampleInterval) : next;
  }

  // Returns how much was new in the journal.
  size_t TendState() {
    const size_t new_records = state_->journal().TryCatchUp();
    state_->TendInBackground();
    if (state_->was_deleted() && !std::exchange(has_reported_deletion_, true))
      Post(StateDeleted{state_->folder().path()});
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
    if (shared.orders.round != orders_.round) return;
    for (auto& [row, meter] : sampler_.meters()) {
      shared.oom.Observe(checks_.MemoryOf(row), meter.LeaderIsWell(), meter.TakeDeath());
      for (const Process& process : meter.Processes()) {
        if (process.id.pid != meter.leader()) shared.seen_at[process.id.pid] = now;
      }
    }
    std::erase_if(shared.seen_at,
                  [&](const auto& entry) { return entry.second < now - kPidsRemembered; });
    shared.NoteShm(now);
  }

  std::shared_ptr<Shared> shared_;
  Mailbox::Sender post_;
  OnNews on_news_;
  MemoryPools pools_;
  std::shared_ptr<RunState> state_;
  LeftRunning left_running_;
  ProcessFinder finder_;
  TreeSampler sampler_;
  MemoryChecks checks_;
  Orders orders_;
  std::map<int, ProcessId> inner_roots_;
  bool has_reported_deletion_ = false;
  Instant sampled_at_;
  Instant published_at_;
  int64_t oom_kills_ = 0;
};

MemorySampler::MemorySampler(EventLoop& loop, const JobSpec& spec, const RunResources& resources,
                             MemoryPools pools, OnNews on_news)
    : mailbox_(loop),
      pools_(std::move(pools)),
      cgroups_(resources.cgroups()),
      shared_(std::make_shared<Shared>()),
      worker_(std::make_shared<Worker>(*this, spec, resources, std::move(on_news))) {}

MemorySampler::~MemorySampler() {
  const std::lock_guard lock(shared_->mutex);
  shared_->closed = true;
  shared_->changed.notify_all();
}

Status MemorySampler::Start() {
  return StartThread([worker = worker_] { worker->Run(); });
}

void MemorySampler::Follow(Orders orders) {
  if (orders == shared_->orders) return;
  const std::lock_guard lock(shared_->mutex);
  if (orders.round != shared_->orders.round) {
    shared_->started_at = Clock::now();
    shared_->seen_at.clear();
    oom_kills_at_start_ = pools_.OomKills();
  }
  for (const auto& [id, root, startup, keeper] : orders.ranks) {
    if (id.is_tree() && std::exchange(shared_->seen_at[id.pid], Instant::max()) != Instant::max())
      shared_->oom.Follow(id.row, {oom_kills_at_start_, LimitHitsOf(id.slot)});
  }
  shared_->orders = std::move(orders);
  shared_->has_new_orders = true;
  shared_->changed.notify_all();
}

void MemorySampler::NoteUnifiedGpuUse(UnifiedGpuUse use) {
  const std::lock_guard lock(shared_->mutex);
  shared_->unified_gpu_use = std::move(use);
}

std::set<pid_t> MemorySampler::RecentPids() const {
  const std::lock_guard lock(shared_->mutex);
  std::set<pid_t> pids;
  for (const auto& [pid, when] : shared_->seen_at) pids.insert(pid);
  return pids;
}

std::optional<ShmUse> MemorySampler::TightestShm() const {
  const std::lock_guard lock(shared_->mutex);
  shared_->NoteShm(Clock::now());
  return shared_->tightest_shm;
}

std::optional<OomKill> MemorySampler::OomKillOf(const RankId& rank, bool of_helper) const {
  const OomCounts counts{pools_.OomKills(), LimitHitsOf(rank.slot)};
  const MemoryPool smallest = pools_.Smallest();
  const std::lock_guard lock(shared_->mutex);
  std::optional<OomKill> kill = shared_->oom.Attribute(rank, of_helper, counts, Clock::now());
  if (kill) kill->pool = {.name = smallest.name, .limit = smallest.limit};
  return kill;
}

}  // namespace rankrun
