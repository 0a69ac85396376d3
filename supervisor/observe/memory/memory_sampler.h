#pragma once

#include "base/event_loop.h"
#include "supervisor/cleanup/run_resources.h"
#include "supervisor/observe/memory/memory_checks.h"

namespace rankrun {

// Samples the table's ranks, and runs the checks of their RAM, on a thread of its own, because a
// read of /proc can wait for as long as a process is stuck. A thread that is stuck is left behind.
class MemorySampler {
 public:
  struct Orders {
    int round = 0;
    bool has_budgets = true;  // a preflight has none
    std::vector<WatchedRank> ranks;
    int pythons = 0;
    bool counts_transfers = false;

    bool operator==(const Orders&) const = default;
  };
  // By row.
  using Samples = std::map<int, std::pair<RankSample, Outlook>>;
  // It is called on the loop, and only with news of the current round.
  using OnNews = std::function<void(const Samples&, News)>;

  MemorySampler(EventLoop& loop, const JobSpec& spec, const RunResources& resources,
                MemoryPools pools, OnNews on_news);
  ~MemorySampler();

  Status Start();
  void Follow(Orders orders);
  void NoteUnifiedGpuUse(UnifiedGpuUse use);

  // Of this attempt: its leaders, and others seen in the last minute.
  std::set<pid_t> RecentPids() const;
  std::optional<ShmUse> TightestShm() const;
  // For a rank that died of SIGKILL, or that says a helper did.
  std::optional<OomKill> OomKillOf(const RankId& rank, bool of_helper) const;

 private:
  struct Shared;
  class Worker;

  int64_t LimitHitsOf(int slot) const { return cgroups_ ? cgroups_->LimitHits(slot) : 0; }

  Mailbox mailbox_;
  MemoryPools pools_;
  std::optional<RankCgroups> cgroups_;
  int64_t oom_kills_at_start_ = 0;
  std::shared_ptr<Shared> shared_;
  std::shared_ptr<Worker> worker_;
};

}  // namespace rankrun
