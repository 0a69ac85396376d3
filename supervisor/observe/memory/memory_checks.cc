#include "supervisor/observe/memory/memory_checks.h"

namespace rankrun {

MemoryChecks::MemoryChecks(MemorySpec spec, int slots, Bytes node_size, TreeSampler& sampler,
                           std::optional<RankCgroups> cgroups, std::function<void(News)> report)
    : spec_(std::move(spec)),
      slots_(slots),
      share_of_node_(std::min(node_size, spec_.allocation > 0 ? spec_.allocation : INT64_MAX) /
                     spec_.allocation_sharers / slots),
      sampler_(sampler),
      cgroups_(std::move(cgroups)),
      report_(std::move(report)),
      guard_(spec_.min_free, Clock::now()) {}

void MemoryChecks::BeginAttempt(bool has_budgets) {
  has_budgets_ = has_budgets;
  trees_.clear();
  inner_.clear();
  checks_.clear();
  budgets_.emplace(slots_, spec_.recycle_share, spec_.enforces);
  leaks_.BeginAttempt(check_node_at_ = Clock::now());
}

void MemoryChecks::Watch(const std::vector<WatchedRank>& ranks, int pythons) {
  const auto inner_ranks = static_cast<int>(
      std::ranges::count(ranks, false, [](auto& one) { return one.id.is_tree(); }));
  std::erase_if(inner_, [&](const auto& entry) {
    return std::ranges::none_of(ranks, [&](auto& one) {
      return one.id.row == entry.first && one.id.pid == entry.second.id.pid;
    });
  });
  for (const auto& [id, root, startup, keeper] : ranks) {
    const auto [entry, is_new] =
        (id.is_tree() ? trees_ : inner_).try_emplace(id.row, RankMemory{.read_at = Clock::now()});
    entry->second.id = id;
    entry->second.budget = BudgetOf(id, inner_ranks, pythons);
    entry->second.startup = startup;
    checks_[id.row].keeper = keeper;
    if (is_new && id.is_tree() && cgroups_ && !has_budgets_) cgroups_->LiftLimit(id.slot);
  }
}

// Under --per-rank, the whole command has a budget for each of its Pythons, and so one that holds
// if it starts no ranks.
Bytes MemoryChecks::BudgetOf(const RankId& rank, int inner_ranks, int pythons) const {
  const PerRank<Amount>& amounts = spec_.max_rss;
  if (!has_budgets_) return 0;
  if (!rank.is_tree())
    return spec_.per_inner_rank ? amounts[rank.local_rank].Of(share_of_node_ / inner_ranks) : 0;
  if (!spec_.per_inner_rank || pythons < 2) return amounts[rank.local_rank].Of(share_of_node_);
  // A share is of the node already, and with a rank that has no budget the whole has none.
  Bytes largest = amounts.others.bytes;
  for (const auto& [local_rank, amount] : amounts.exceptions)
    largest = std::max(largest, amount.bytes);
  return amounts.others.bytes == 0 ? 0 : largest * pythons;
}

Instant MemoryChecks::Run(bool samples_all, const std::optional<UnifiedGpuUse>& unified) {
  const Instant now = Clock::now();
  const auto is_due = [&](Instant at) { return now + (kShortestInterval / 2) >= at; };
  const bool checks_node = is_due(check_node_at_);
  const std::vector<MemoryPool> pools = sampler_.BeginRound(checks_node);
  Instant next = Instant::max();
  // These come first and each time, since a finding about the whole command names one of them.
  for (auto& [row, rank] : inner_) next = std::min(next, now + CheckRank(rank));
  for (auto& [row, rank] : trees_) {
    Instant& sample_at = checks_.at(row).sample_at;
    if (samples_all || checks_node || is_due(sample_at)) sample_at = now + CheckRank(rank);
    next = std::min(next, sample_at);
  }
  if (checks_node) check_node_at_ = now + CheckNode(pools, unified);
  return std::min(next, check_node_at_);
}

Duration MemoryChecks::CheckRank(RankMemory& rank) {
  using Request = BudgetDetector::Request;
  const int row = rank.id.row;
  Check& check = checks_.at(row);
  rank.latest = sampler_.Sample(row);
  // Where both a command and its ranks have budgets, the command's is only a backstop.
  const bool is_in_charge = rank.id.is_tree() != InnerRanksHaveBudgets();
  // Others may be using some of its share.
  const Bytes limit = rank.budget > 0      ? rank.budget
                      : room_per_tree_ > 0 ? std::min(share_of_node_, rank.total() + room_per_tree_)
                                           : share_of_node_;
  const bool renews = has_budgets_ && is_in_charge && (rank.id.is_tree() || rank.budget > 0);
  rank.renew_at = renews ? Amount{.share = spec_.renew_share}.Of(limit) : 0;
  BudgetDetector::Decision decision = budgets_->OnSample(rank);
  while (decision.request != Request::kNone) {
    // If the keeper does not answer, the reading must do as it is.
    if (decision.request == Request::kFrozenReading) check.freeze = check.keeper.Freeze();
    const MemoryReading reading = sampler_.Read(row, decision.request == Request::kFrozenReading);
    rank.Add(reading);
    decision = budgets_->OnReading(rank, reading);
    if (!rank.is_being_killed) check.freeze.Reset();
  }
  if (rank.renew_at > 0 && rank.total() > rank.renew_at && !rank.is_being_killed) {
    if (rank.latest.at >= check.report_renewal_at) {
      check.report_renewal_at = rank.latest.at + 100ms;
      report_(RenewalDue{Narrowed(rank.Use(), false), limit, row});
    }
    // The first renewal is warning enough.
    if (decision.crossed && decision.crossed->crossing == Crossing::kWarning)
      decision.crossed.reset();
  }
  if (auto& crossed = decision.crossed;
      crossed && (crossed->crossing == Crossing::kOver || is_in_charge)) {
    crossed->use = Narrowed(crossed->use, false);
    report_(*crossed);
  }
  rank.Record();
  if (rank.budget == 0) return kLongestInterval;
  if (const std::optional<Process>& hidden = sampler_.meters().at(row).hidden();
      hidden && !std::exchange(has_reported_hidden_, true))
    report_(HiddenProcess{rank.id, hidden->id.pid});
  const Bytes shared = rank.latest.usage.shared + rank.latest.usage.pinned;
  return budgets_->NextInterval(rank, cgroups_ && rank.id.is_tree()
                                          ? cgroups_->Limit(row, rank.budget, shared)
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
    for (const auto& [number, rank] : trees_) used += rank.total();
    pools.push_back({"the Slurm step", false, spec_.allocation, spec_.allocation - used, used});
  }
  if (unified) {  // the GPU's memory cannot be swapped, nor come from swap
    pools[0].available -= measured[0].free_swap;
    pools[0].held += unified->by_all;
    for (auto& [number, rank] : trees_)
      rank.on_unified_gpu = unified->by_slot.contains(number) ? unified->by_slot.at(number) : 0;
  }
  for (const PoolSample& pool : pools) {
    for (const int row : guard_.RanksToRead(pool, trees_, Clock::now()))
      trees_.at(row).Add(sampler_.Read(row, false));
    std::optional<Shortage> shortage = guard_.Judge(
        pool, trees_, [&] { return sampler_.OutsiderSizes(); }, Clock::now());
    if (shortage && shortage->victim) shortage->victim = Narrowed(*shortage->victim, false);
    if (shortage) report_(*shortage);
  }

  const PoolSample& tightest = *std::ranges::min_element(pools, {}, &PoolSample::available);
  const Bytes floor = guard_.FloorOf(tightest);
  room_per_tree_ = (tightest.available - floor) / slots_;
  std::optional<PoolSample> shm;
  if (const auto space = ReadShmSpace()) shm = {.limit = space->size, .available = space->free};
  for (LeakFound& leak : leaks_.Observe(trees_, InnerRanksHaveBudgets() ? inner_ : trees_, tightest,
                                        floor, shm, Clock::now())) {
    leak.use = Narrowed(leak.use, true);
    report_(leak);
  }
  return guard_.NextInterval(pools);
}

}  // namespace rankrun
