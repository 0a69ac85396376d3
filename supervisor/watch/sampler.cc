#include "supervisor/watch/sampler.h"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <system_error>
#include <thread>

#include "host/ipc/claims.h"
#include "host/process.h"

namespace rankrun {
namespace {

constexpr Duration kFirstInterval = 10ms;
constexpr Duration kInterval = 1s;
constexpr Duration kIntervalOfBusyJournal = 100ms;
constexpr Duration kPidsRemembered = 1min;
constexpr Duration kShmRemembered = 5s;

}  // namespace

class Sampler::Worker {
 public:
  struct Tree {
    pid_t keeper = 0;
    pid_t leader = 0;
  };

  Worker(int ranks, std::shared_ptr<Journal> journal)
      : trees(ranks), journal_(std::move(journal)) {}

  void Run() {
    std::unique_lock lock(mutex);
    while (!closed) {
      changed.wait_for(lock, interval, [&] { return closed || std::exchange(restarted, false); });
      if (closed) break;
      interval = std::min(2 * interval, kInterval);
      const std::vector<Tree> followed = trees;
      lock.unlock();
      Sample(followed);
      lock.lock();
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

  std::mutex mutex;
  std::condition_variable changed;
  bool closed = false;
  bool restarted = false;
  Duration interval = kFirstInterval;
  std::vector<Tree> trees;
  std::map<pid_t, Instant> seen_at;
  std::optional<ShmSpace> tightest_shm;
  Instant tightest_at;

 private:
  void Sample(const std::vector<Tree>& followed) {
    std::vector<pid_t> pids;
    for (int rank = 0; rank < std::ssize(followed); ++rank) {
      const std::vector<Process> tree = WithDescendants(ChildrenOf(followed[rank].keeper));
      for (const Process& process : tree) pids.push_back(process.id.pid);
      if (journal_) ClaimObjectsOf(WithoutJournal(tree), journal_->path(), rank);
    }
    const bool busy = journal_ && journal_->CatchUp() > 64 * kKiB;
    if (journal_) journal_->CompactIfLarge();

    const std::lock_guard lock(mutex);
    const Instant now = Clock::now();
    if (busy) interval = kIntervalOfBusyJournal;
    for (const pid_t pid : pids) seen_at[pid] = now;
    std::erase_if(seen_at, [&](const auto& entry) { return now - entry.second > kPidsRemembered; });
    NoteShm(now);
  }

  std::shared_ptr<Journal> journal_;
};

Sampler::Sampler(int ranks, std::shared_ptr<Journal> journal)
    : worker_(std::make_shared<Worker>(ranks, std::move(journal))) {
  try {
    std::thread([worker = worker_] { worker->Run(); }).detach();
  } catch (const std::system_error&) {  // out of pids: the ranks will fail to start, and say so
  }
}

Sampler::~Sampler() {
  const std::lock_guard lock(worker_->mutex);
  worker_->closed = true;
  worker_->changed.notify_all();
}

void Sampler::BeginAttempt() {
  const std::lock_guard lock(worker_->mutex);
  std::ranges::fill(worker_->trees, Worker::Tree());
  worker_->seen_at.clear();
  worker_->interval = kFirstInterval;
  worker_->restarted = true;
  worker_->changed.notify_all();
}

void Sampler::Follow(int rank, pid_t keeper, pid_t leader) {
  const std::lock_guard lock(worker_->mutex);
  worker_->trees.at(rank) = {keeper, leader};
}

std::set<pid_t> Sampler::RecentPids() const {
  const std::lock_guard lock(worker_->mutex);
  std::set<pid_t> pids;
  for (const Worker::Tree& tree : worker_->trees) pids.insert(tree.leader);
  for (const auto& [pid, when] : worker_->seen_at) pids.insert(pid);
  return pids;
}

std::optional<ShmSpace> Sampler::TightestShm() const {
  const std::lock_guard lock(worker_->mutex);
  worker_->NoteShm(Clock::now());
  return worker_->tightest_shm;
}

}  // namespace rankrun
