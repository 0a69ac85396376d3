#include "supervisor/monitors/memory_checks.h"

#include <algorithm>

#include "supervisor/report/memory_diagnosis.h"

namespace rankrun {

MemoryChecks::MemoryChecks(MemorySpec spec, int ranks, Bytes node_size, TreeSampler& sampler,
                           std::optional<RankCgroups> cgroups,
                           std::function<void(MemoryFinding)> report)
    : spec_(std::move(spec)),
      rank_count_(ranks),
      share_of_node_(std::min(node_size, spec_.allocation > 0 ? spec_.allocation : INT64_MAX) /
                     spec_.allocation_sharers / ranks),
      sampler_(sampler),
      cgroups_(std::move(cgroups)),
      report_(std::move(report)),
      guard_(spec_.min_free, Clock::now()) {}

void MemoryChecks::BeginAttempt(bool has_budgets) {
  has_budgets_ = has_budgets;
  ranks_.clear();
  trees_.clear();
  budgets_.emplace(rank_count_, spec_.recycle_share, spec_.enforces);
  leaks_.BeginAttempt(check_node_at_ = Clock::now());
}

void MemoryChecks::Follow(int rank, KeeperHandle keeper) {
  ranks_[rank] = {.rank = rank,
                  .budget = BudgetOf(rank, 1),
                  .recycles = spec_.recycle_share > 0,
                  .read_at = Clock::now()};
  trees_[rank].keeper = std::move(keeper);
  if (cgroups_ && !has_budgets_) cgroups_->LiftLimit(rank);
}

Bytes MemoryChecks::BudgetOf(int rank, int sharers) const {
  return has_budgets_ ? spec_.max_rss[rank].Of(share_of_node_ / sharers) : 0;
}

void MemoryChecks::FollowInner(const std::vector<InnerRank>& ranks, const KeeperHandle& keeper) {
  is_of_inner_ranks_ = true;
  RankMemories before = std::exchange(ranks_, {});
  std::erase_if(trees_, [&](const auto& entry) {
    return std::ranges::count(ranks, entry.first, &InnerRank::local_rank) == 0;
  });
  for (const InnerRank& inner : ranks) {
    const int number = inner.local_rank;
    Follow(number, keeper);
    if (const auto old = before.find(number);
        old != before.end() && old->second.inner->process == inner.process)
      ranks_[number] = old->second;
    ranks_[number].inner = inner;
    ranks_[number].budget =
        spec_.per_inner_rank ? BudgetOf(number, static_cast<int>(ranks.size())) : 0;
  }
}

void MemoryChecks::NotePythons(int count) {
  if (!spec_.per_inner_rank || !ranks_.contains(0)) return;
  // A share is of the node already, and with a rank that has no budget the whole has none.
  Bytes largest = spec_.max_rss.others.bytes;
  for (const auto& [rank, amount] : spec_.max_rss.exceptions)
    largest = std::max(largest, amount.bytes);
  const bool is_open = count > 1 && spec_.max_rss.others.bytes == 0;
  ranks_[0].budget = is_open ? 0 : count > 1 && has_budgets_ ? largest * count : BudgetOf(0, 1);
}

void MemoryChecks::NoteStartups(const std::map<int, Startup>& by_slot) {
  for (auto& [number, rank] : ranks_) {
    if (const auto startup = by_slot.find(is_of_inner_ranks_ ? 0 : number);
        startup != by_slot.end())
      rank.startup = startup->second;
  }
}

MemorySnapshot MemoryChecks::Narrowed(const MemorySnapshot& snapshot, bool by_growth) const {
  return inner_ != nullptr ? NarrowToRank(snapshot, *inner_, by_growth) : snapshot;
}

Instant MemoryChecks::Run(bool samples_all, const std::optional<UnifiedGpuUse>& unified) {
  const Instant now = Clock::now();
  const auto is_due = [&](Instant at) { return now + (kShortestInterval / 2) >= at; };
  const bool checks_node = is_due(check_node_at_);
  const std::vector<MemoryPool> pools = sampler_.BeginRound(checks_node);
  Instant next = Instant::max();
  for (auto& [rank, tree] : trees_) {
    if (samples_all || checks_node || is_due(tree.sample_at))
      tree.sample_at = now + CheckRank(ranks_.at(rank));
    next = std::min(next, tree.sample_at);
  }
  if (checks_node) check_node_at_ = now + CheckNode(pools, unified);
  return std::min(next, check_node_at_);
}

Duration MemoryChecks::CheckRank(RankMemory& rank) {
  using Request = BudgetDetector::Request;
  Tree& tree = trees_.at(rank.rank);
  rank.latest = sampler_.Sample(rank.rank);
  const bool renews =
      has_budgets_ && (is_of_inner_ranks_ ? rank.budget > 0 : !InnerRanksHaveBudgets());
  const Bytes limit = rank.budget > 0 ? rank.budget : share_of_node_;
  rank.renew_at = renews ? Amount{.share = spec_.renew_share}.Of(limit) : 0;
  BudgetDetector::Decision decision = budgets_->OnSample(rank);
  while (decision.request != Request::kNone) {
    // If the keeper does not answer, the reading must do as it is.
    if (decision.request == Request::kFrozenReading) tree.freeze = tree.keeper.Freeze();
    const MemoryReading reading =
        sampler_.Read(rank.rank, decision.request == Request::kFrozenReading);
    rank.Add(reading);
    decision = budgets_->OnReading(rank, reading);
    if (!rank.is_being_killed) tree.freeze.Reset();
  }
  if (rank.renew_at > 0 && rank.total() > rank.renew_at && !rank.is_being_killed) {
    if (rank.latest.at >= tree.tell_of_renewal_at) {
      tree.tell_of_renewal_at = rank.latest.at + 100ms;
      report_(RenewalDue{Narrowed(rank.Snapshot(), false), limit});
    }
    // The first renewal is warning enough.
    if (decision.crossed && decision.crossed->crossing == Crossing::kWarning)
      decision.crossed.reset();
  }
  if (auto& crossed = decision.crossed;
      crossed && (crossed->crossing == Crossing::kOver || !InnerRanksHaveBudgets())) {
    crossed->snapshot = Narrowed(crossed->snapshot, false);
    report_(*crossed);
  }
  rank.Record();
  if (rank.budget == 0) return kLongestInterval;
  const std::optional<Process>& hidden = sampler_.meters().at(rank.rank).hidden();
  if (hidden && !std::exchange(said_hidden_, true))
    report_(DescribeHiddenProcess(rank.rank, hidden->id.pid));
  return budgets_->NextInterval(
      rank, cgroups_ ? cgroups_->Limit(rank.rank, rank.budget,
                                       rank.latest.usage.shared + rank.latest.usage.pinned)
                     : std::nullopt);
}

Duration MemoryChecks::CheckNode(const std::vector<MemoryPool>& measured,
                                 const std::optional<UnifiedGpuUse>& unified) {
  std::vector<PoolSample> pools;
  pools.reserve(measured.size() + 1);
  for (const MemoryPool& pool : measured)
    pools.push_back(
        {pool.name, pool.is_machine, pool.limit, pool.available, pool.anonymous + pool.shared});
  if (spec_.guards_allocation) {
    Bytes used = 0;
    for (const auto& [number, rank] : ranks_) used += rank.total();
    pools.push_back({"the Slurm step", false, spec_.allocation, spec_.allocation - used, used});
  }
  if (unified) {  // the GPU's memory cannot be swapped, nor come from swap
    pools[0].available -= measured[0].free_swap;
    pools[0].held += unified->by_all;
    for (auto& [number, rank] : ranks_)
      rank.on_unified_gpu =
          unified->by_rank.contains(number) ? unified->by_rank.at(number).used : 0;
  }
  for (const PoolSample& pool : pools) {
    if (is_of_inner_ranks_) break;
    for (const int rank : guard_.RanksToRead(pool, ranks_, Clock::now()))
      ranks_.at(rank).Add(sampler_.Read(rank, false));
    std::optional<Shortage> shortage = guard_.Judge(
        pool, ranks_, [&] { return sampler_.OutsiderSizes(); }, Clock::now());
    if (shortage && shortage->victim) shortage->victim = Narrowed(*shortage->victim, false);
    if (shortage) report_(*shortage);
  }

  const PoolSample& tightest = *std::ranges::min_element(pools, {}, &PoolSample::available);
  const Bytes floor = guard_.FloorOf(tightest);
  room_per_rank_ = (tightest.available - floor) / rank_count_;
  std::optional<PoolSample> shm;
  if (const auto space = ReadShmSpace()) shm = {.limit = space->size, .available = space->free};
  for (LeakFound& leak : leaks_.Observe(ranks_, tightest, floor, shm, Clock::now())) {
    // Each limit is one forecaster's.
    if (leak.limit == LeakFound::Limit::kBudget ? InnerRanksHaveBudgets() : is_of_inner_ranks_)
      continue;
    leak.snapshot = Narrowed(leak.snapshot, true);
    report_(leak);
  }
  return guard_.NextInterval(pools);
}

}  // namespace rankrun
