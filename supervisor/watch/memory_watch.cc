#include "supervisor/watch/memory_watch.h"

#include <algorithm>

#include "signals/tree.h"

namespace rankrun {
namespace {

constexpr Duration kShortestIntervalWhileClimbing = 3ms;
constexpr Bytes kClimb = 12 * kMiB;  // from one look to the next
// Readings that nothing calls for are spaced by this multiple of their cost, for each rank.
constexpr int kRoutineSpacing = 400;
constexpr int kSpacingWhileGrowing = 100;
constexpr Duration kTimeForSegments = 1ms;  // at each look
constexpr Bytes kSurelyOver = 32 * kMiB;

Bytes Noticeable(Bytes total) { return std::max(16 * kMiB, total / 32); }

// What the cheap counters say of a rank.
struct Estimate {
  Bytes solid = 0;
  Bytes suspected = 0;
  bool trusted = false;
};

bool SeemsOverBudget(const WatchedRank& rank, const Estimate& estimate) {
  return estimate.solid > rank.budget + kSurelyOver ||
         (estimate.solid > rank.budget && (estimate.trusted || rank.meter.IsSimple())) ||
         (estimate.suspected > rank.budget + kSurelyOver && rank.false_alarms == 0);
}

bool SeemsPast(Bytes mark, const WatchedRank& rank, const Estimate& estimate) {
  return estimate.solid > mark + kSurelyOver || (estimate.suspected > mark && estimate.trusted) ||
         (estimate.solid > mark && rank.MayRead(10));
}

bool RoutineReadingIsDue(const WatchedRank& rank, const Estimate& estimate, int ranks) {
  const bool may_be_copying = estimate.suspected - estimate.solid > Noticeable(estimate.solid);
  if (!may_be_copying && !rank.meter.changed_since_reading()) return false;
  return Clock::now() - rank.read_at >= 500ms &&
         rank.MayRead(may_be_copying && estimate.trusted ? kSpacingWhileGrowing
                                                         : kRoutineSpacing * ranks);
}

}  // namespace

MemoryWatch::MemoryWatch(MemorySpec spec, int ranks, MemoryPools pools,
                         std::optional<RankCgroups> cgroups, std::shared_ptr<Journal> journal,
                         bool is_preloaded, std::function<void(Event)> report)
    : spec_(std::move(spec)),
      rank_count_(ranks),
      pools_(std::move(pools)),
      cgroups_(std::move(cgroups)),
      journal_(std::move(journal)),
      is_preloaded_(is_preloaded),
      report_(std::move(report)),
      share_of_node_(
          std::min(pools_.Smallest().limit, spec_.allocation > 0 ? spec_.allocation : INT64_MAX) /
          spec_.allocation_sharers / ranks),
      guard_(spec_.min_free, ranks_, report_),
      leaks_(ranks_, report_) {}

void MemoryWatch::BeginAttempt(bool has_budgets) {
  has_budgets_ = has_budgets;
  ranks_.clear();
  named_shared_.Doubt();
  full_measurements_ = 0;
  leaks_.BeginAttempt();
  guard_at_ = Clock::now();
}

void MemoryWatch::Follow(int rank, ProcessId keeper, LeftRunning left_running) {
  if (ranks_.contains(rank)) return;
  WatchedRank added{.number = rank,
                    .meter = RankMeter(keeper, std::move(left_running), start_),
                    .journal = is_preloaded_ ? journal_.get() : nullptr,
                    .budget = has_budgets_ ? spec_.max_rss[rank].Of(share_of_node_) : 0,
                    .gauge = BudgetGauge(spec_.recycle_share),
                    .recycles = spec_.recycle_share > 0,
                    .read_at = Clock::now()};
  added.gauge.Track(0, added.budget, Clock::now());
  if (cgroups_ && !has_budgets_) cgroups_->LiftLimit(rank);
  added.meter.Walk();
  ranks_.emplace(rank, std::move(added));
}

Instant MemoryWatch::Tick() {
  const Instant now = Clock::now();
  const bool guard_is_due = now + (kShortestInterval / 2) >= guard_at_;
  std::vector<MemoryPool> pools =
      guard_is_due ? pools_.ReadAll() : std::vector{pools_.ReadMachine()};
  TakeNewSegments();
  if (std::abs(pools[0].shared - shared_when_counted_) >= kMiB) {
    shared_when_counted_ = pools[0].shared;
    named_shared_.Doubt();
  }
  named_shared_.Measure(kTimeForSegments);
  unmeasured_ = named_shared_.Unmeasured(pools[0].shared);
  for (auto& [number, rank] : ranks_) {
    if (!guard_is_due && now + (kShortestInterval / 2) < rank.poll_at) continue;
    rank.meter.Poll(pools[0], named_shared_.Of(number));
    CheckBudget(rank);
    if (rank.budget > 0 && rank.meter.unmeasured() && !std::exchange(said_unmeasured_, true)) {
      report_(event::Noticed{
          {.local_rank = number,
           .what = "is only partly held to its memory budget",
           .details = {
               {"why",
                fmt::format("/proc is mounted with hidepid and hides pid {}, as it does ssh-agent "
                            "and all that is not dumpable, so that one's memory is not counted",
                            rank.meter.unmeasured()->id.pid)}}}});
    }
    // While pages may be being copied the estimate stands still; the next reading fills that gap.
    const Usage solid = rank.meter.Solid();
    if (rank.meter.Suspected() - solid.total() < Noticeable(solid.total()))
      rank.history.Add(Clock::now(), solid);

    Bytes room = INT64_MAX;
    if (rank.budget > 0 && !rank.condemned && rank.gauge.NextMark(rank.budget)) {
      const Bytes mark = spec_.recycle_share > 0
                             ? Amount{.share = spec_.recycle_share}.Of(rank.budget)
                             : rank.budget;
      room = mark - std::max(rank.meter.Suspected(), solid.total() + unmeasured_);
    }
    if (cgroups_ && rank.budget > 0) {
      room = std::min(room, cgroups_->Limit(number, rank.budget, solid.shared).value_or(room));
    }
    const Bytes total = solid.total() + unmeasured_;
    const bool climbs = total - std::exchange(rank.last_total, total) > kClimb;
    rank.poll_at =
        now + TimeToUse(room, climbs ? kShortestIntervalWhileClimbing : kShortestInterval);
  }
  if (guard_is_due) {
    if (spec_.guards_allocation) pools.push_back(Allocation());
    if (unified_gpu_use_) {  // the GPU's memory cannot be swapped, nor come from swap
      pools[0].available -= pools[0].free_swap;
      pools[0].anonymous += unified_gpu_use_->by_all;
      for (auto& [number, rank] : ranks_) rank.unified_gpu = unified_gpu_use_->by_rank[number];
    }
    guard_at_ = now + guard_.Check(pools);
    const MemoryPool& tightest = *std::ranges::min_element(pools, {}, &MemoryPool::available);
    room_per_rank_ = (tightest.available - guard_.FloorOf(tightest)) / rank_count_;
    leaks_.Check(tightest, guard_.FloorOf(tightest));
  }
  Instant next = guard_at_;
  for (const auto& [number, rank] : ranks_) next = std::min(next, rank.poll_at);
  return next;
}

MemoryPool MemoryWatch::Allocation() const {
  Bytes used = 0;
  for (const auto& [number, rank] : ranks_) used += rank.meter.Solid().total();
  return {"the Slurm step", false, spec_.allocation, spec_.allocation - used, used};
}

void MemoryWatch::TakeNewSegments() {
  const OwnedObjects added = journal_ ? journal_->TakeNewObjects() : OwnedObjects();
  if (added.empty()) return;
  named_shared_.Add(added);
  named_shared_.Doubt();
}

// Measured afresh, or a segment that was just unlinked would count both with and without its name.
std::optional<Usage> MemoryWatch::Read(WatchedRank& rank, bool is_for_kill) {
  const Duration cpu_before = ThreadCpuTime();
  if (journal_ && is_for_kill) journal_->CatchUp();
  TakeNewSegments();
  named_shared_.Doubt();
  named_shared_.Measure(is_for_kill ? Duration::max() : kTimeForSegments);
  const Duration cost_of_segments = ThreadCpuTime() - cpu_before;
  const MemoryPool machine = pools_.ReadMachine();
  unmeasured_ = named_shared_.Unmeasured(machine.shared);
  // The growth may be a neighbour's, which must not keep the rank stopped.
  if (is_for_kill)
    measure_all_at_ = Clock::now() + cost_of_segments * (1 << std::min(full_measurements_++, 5));
  rank.meter.Poll(machine, named_shared_.Of(rank.number));
  const std::optional<Usage> usage = ReadRank(rank, ranks_, is_for_kill);
  rank.reading_cost += cost_of_segments;
  return usage;
}

void MemoryWatch::CheckBudget(WatchedRank& rank) {
  if (rank.condemned) return;
  const Estimate estimate{rank.meter.Solid().total(), rank.meter.Suspected(), rank.IsTrusted()};
  rank.gauge.Track(estimate.solid, rank.budget, Clock::now());
  const std::optional<Bytes> next_mark = rank.gauge.NextMark(rank.budget);
  const bool has_mark = rank.budget > 0 && next_mark.has_value();
  const Bytes mark = next_mark.value_or(0);
  // Measuring very many segments takes so long that the rank must stand still for it.
  const bool segments_may_be_over = unmeasured_ > kMiB &&
                                    estimate.solid + unmeasured_ > rank.budget &&
                                    Clock::now() >= measure_all_at_;
  if (has_mark && spec_.enforces && (SeemsOverBudget(rank, estimate) || segments_may_be_over))
    return Confirm(rank);

  std::optional<Usage> usage;
  if (rank.meter.IsSimple()) {
    usage = rank.meter.Solid();
  } else if (RoutineReadingIsDue(rank, estimate, rank_count_) ||
             (has_mark && SeemsPast(mark, rank, estimate))) {
    usage = Read(rank);
    // Where short-lived children spoil every reading, the estimate will do for all but a kill.
    if (!usage && has_mark && estimate.solid > mark) usage = rank.meter.Solid();
  }
  if (!usage || !has_mark) return;
  if (spec_.enforces && usage->total() > rank.budget) return Confirm(rank);
  if (const std::optional<Crossing> crossing = rank.gauge.Pass(usage->total(), rank.budget)) {
    report_(EventFor(*crossing, rank.Scene(*usage), rank.budget, false,
                     rank.gauge.ClimbedSteeply(Clock::now())));
  }
}

// Only a tree that stands still gives a reading to kill on. It cannot overshoot meanwhile, either.
void MemoryWatch::Confirm(WatchedRank& rank) {
  std::vector<Process> frozen = rank.meter.Freeze();
  const std::optional<Usage> usage = Read(rank, true);
  if (usage && usage->total() > rank.budget) {
    rank.condemned = true;  // and it stays frozen until it is killed
    return report_(EventFor(Crossing::kOver, rank.Scene(*usage), rank.budget, true, false));
  }
  std::erase_if(frozen, [](const Process& process) { return process.state == 'T'; });  // not by us
  Thaw(frozen);
}

}  // namespace rankrun
