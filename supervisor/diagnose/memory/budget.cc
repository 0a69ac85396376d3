#include "supervisor/diagnose/memory/budget.h"

#include "supervisor/model/amount.h"

namespace rankrun {

namespace {

constexpr Duration kShortestIntervalWhileClimbing = 3ms;
constexpr Bytes kClimb = 12 * kMiB;  // from one sample to the next
// Readings that nothing calls for are spaced by this multiple of their cost, for each rank.
constexpr int kRoutineSpacing = 400;
constexpr int kSpacingWhileGrowing = 100;
constexpr Bytes kSurelyOver = 32 * kMiB;

bool SeemsOverBudget(const RankMemory& rank) {
  return rank.total() > rank.budget + kSurelyOver ||
         (rank.total() > rank.budget && (rank.IsTrusted() || rank.latest.is_exact)) ||
         (rank.latest.upper_estimate > rank.budget + kSurelyOver && rank.false_alarms == 0);
}

bool SeemsPast(Bytes mark, const RankMemory& rank) {
  return rank.total() > mark + kSurelyOver ||
         (rank.latest.upper_estimate > mark && rank.IsTrusted()) ||
         (rank.total() > mark && rank.MayRead(10));
}

bool RoutineReadingIsDue(const RankMemory& rank, int ranks) {
  if (!rank.MayBeCopying() && !rank.latest.has_changed) return false;
  return rank.latest.at - rank.read_at >= 500ms &&
         rank.MayRead(rank.MayBeCopying() && rank.IsTrusted() ? kSpacingWhileGrowing
                                                              : kRoutineSpacing * ranks);
}

}  // namespace

std::optional<Bytes> BudgetGauge::Mark(Crossing crossing, Bytes budget) const {
  if (passed_ >= crossing) return std::nullopt;
  if (crossing == Crossing::kOver) return budget;
  if (crossing == Crossing::kRecycle) {
    return recycle_share_ > 0 ? std::optional(Amount{.share = recycle_share_}.Of(budget))
                              : std::nullopt;
  }
  // A recycle that comes first is warning enough.
  if (recycle_share_ > 0 && recycle_share_ <= kWarningShare) return std::nullopt;
  return Amount{.share = kWarningShare}.Of(budget);
}

std::optional<Bytes> BudgetGauge::NextMark(Bytes budget) const {
  for (const Crossing crossing : {Crossing::kWarning, Crossing::kRecycle, Crossing::kOver}) {
    if (const std::optional<Bytes> mark = Mark(crossing, budget)) return mark;
  }
  return std::nullopt;
}

std::optional<Crossing> BudgetGauge::Pass(Bytes used, Bytes budget) {
  for (const Crossing crossing : {Crossing::kOver, Crossing::kRecycle, Crossing::kWarning}) {
    if (const std::optional<Bytes> mark = Mark(crossing, budget); mark && used > *mark) {
      return passed_ = crossing;
    }
  }
  return std::nullopt;
}

void BudgetGauge::Track(Bytes used, Bytes budget, Instant now) {
  if (2 * used < Amount{.share = recycle_share_}.Of(budget)) low_at_ = now;
}

BudgetDetector::Progress& BudgetDetector::ProgressOf(const RankMemory& rank) {
  const auto [entry, is_new] =
      progress_.try_emplace(rank.id.row, Progress{BudgetGauge(recycle_share_)});
  if (is_new) entry->second.gauge.Track(0, rank.budget, rank.latest.at);
  return entry->second;
}

std::optional<Bytes> BudgetDetector::NextMark(const RankMemory& rank) {
  return rank.budget > 0 && !rank.is_being_killed ? ProgressOf(rank).gauge.NextMark(rank.budget)
                                                  : std::nullopt;
}

BudgetDetector::Decision BudgetDetector::OnSample(RankMemory& rank) {
  if (rank.is_being_killed) return {};
  const MemorySample& sample = rank.latest;
  ProgressOf(rank).gauge.Track(rank.total(), rank.budget, sample.at);
  const std::optional<Bytes> mark = NextMark(rank);
  // Measuring very many segments takes so long that the rank must stand still for it.
  const bool segments_may_be_over = sample.unmeasured > kMiB &&
                                    rank.total() + sample.unmeasured > rank.budget &&
                                    sample.at >= measure_segments_at_;
  if (mark && enforces_ && (SeemsOverBudget(rank) || segments_may_be_over))
    return {Request::kFrozenReading};
  if (sample.is_exact) return Judge(rank, false);
  const bool may_need_renewal = rank.total() <= rank.renew_at &&
                                sample.upper_estimate > rank.renew_at && rank.IsTrusted() &&
                                rank.MayRead(10);
  const bool wants_reading =
      RoutineReadingIsDue(rank, ranks_) || may_need_renewal || (mark && SeemsPast(*mark, rank));
  return {wants_reading ? Request::kReading : Request::kNone};
}

BudgetDetector::Decision BudgetDetector::OnReading(RankMemory& rank, const MemoryReading& reading) {
  if (reading.was_frozen) {
    // The growth may be a neighbour's, which must not keep the rank stopped.
    measure_segments_at_ =
        rank.latest.at + reading.cost_of_segments * (1 << std::min(frozen_readings_++, 5));
    if (!reading.is_valid || rank.total() <= rank.budget) return {};
  }
  // Where short-lived children spoil every reading, the counters will do for all but a kill.
  return Judge(rank, reading.was_frozen);
}

BudgetDetector::Decision BudgetDetector::Judge(RankMemory& rank, bool was_frozen) {
  if (!NextMark(rank)) return {};
  if (enforces_ && rank.total() > rank.budget) {
    if (!was_frozen) return {Request::kFrozenReading};
    rank.is_being_killed = true;
  }
  BudgetGauge& gauge = ProgressOf(rank).gauge;
  const std::optional<Crossing> crossing = gauge.Pass(rank.total(), rank.budget);
  if (!crossing) return {};
  return {.crossed = BudgetCrossed{*crossing, rank.Use(), rank.budget, enforces_,
                                   gauge.ClimbedSteeply(rank.latest.at)}};
}

Duration BudgetDetector::NextInterval(const RankMemory& rank, std::optional<Bytes> room_in_cgroup) {
  const Bytes total = rank.total() + rank.latest.unmeasured;
  Bytes room = room_in_cgroup.value_or(INT64_MAX);
  if (NextMark(rank)) {
    const Bytes mark = Amount{rank.budget, recycle_share_}.Of(rank.budget);
    room = std::min(room, mark - std::max(rank.latest.upper_estimate, total));
  }
  if (rank.renew_at > total) room = std::min(room, rank.renew_at - total);
  const bool climbs = total - std::exchange(ProgressOf(rank).last_total, total) > kClimb;
  return TimeToUse(room, climbs ? kShortestIntervalWhileClimbing : kShortestInterval);
}

}  // namespace rankrun
