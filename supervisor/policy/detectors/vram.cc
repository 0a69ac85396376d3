#include "supervisor/policy/detectors/vram.h"

#include <algorithm>
#include <utility>

namespace rankrun {

namespace {

using Reason = VramUnenforced::Reason;

// The driver holds a lock that the job needs too while it lists processes.
constexpr Duration kIntervalWithBudget = 500ms;
constexpr Duration kIntervalWithoutBudget = 2s;
constexpr Duration kIntervalToConfirm = 20ms;
constexpr Bytes kUnexplained = 64 * kMiB;

// What may be the job's, although the driver lists it under none of the job's pids.
struct UnexplainedUse {
  Bytes under_other_pids = 0;  // the host's, or an MPS server's
  Bytes under_none = 0;
};

UnexplainedUse UnexplainedOn(const GpuSample* gpu) {
  if (gpu == nullptr) return {};
  UnexplainedUse use{.under_none = gpu->used.value_or(0)};
  for (const GpuUser& user : gpu->users) {
    use.under_none -= user.used.value_or(0);
    if (!user.is_alive || user.is_mps_server) use.under_other_pids += user.used.value_or(0);
  }
  return use;
}

}  // namespace

void VramDetector::BeginAttempt(Instant now) {
  ranks_.clear();
  startups_.clear();
  began_ = now;
}

void VramDetector::Note(VramUnenforced why) {
  if (has_budget() && !std::exchange(is_unenforced_, true)) found_.emplace_back(std::move(why));
}

std::vector<VramDetector::Finding> VramDetector::CannotEnforce(VramUnenforced why) {
  Note(std::move(why));
  return std::exchange(found_, {});
}

std::vector<VramDetector::Finding> VramDetector::Observe(const DriverSample& sample,
                                                         const DriverSample& at_start,
                                                         const HasOpen& has_open) {
  std::map<int, std::map<int, Bytes>> holdings;  // by rank and GPU
  for (const GpuSample& gpu : sample.gpus) {
    if (gpu.is_visible && !gpu.listing_problem.empty())
      Note({Reason::kListingFails, gpu.listing_problem, gpu.index});
    for (const GpuUser& user : gpu.users) {
      if (user.rank && user.used) holdings[*user.rank][gpu.index] += *user.used;
      if (user.rank && !user.used) Note({Reason::kNoFigures});
    }
  }
  if (holdings.empty() && ranks_.empty() && has_budget() && !is_unenforced_)
    ExplainMissingFigures(sample, at_start, has_open);
  for (auto& [number, rank] : ranks_) {
    if (!holdings.contains(number)) rank.outlook.used = rank.samples_over = 0;
  }
  const bool forecasts = gate_.Due(sample.at, sample.at - began_);
  for (const auto& [number, by_gpu] : holdings)
    JudgeRank({.resource = Resource::kVram,
               .rank = number,
               .by_gpu = by_gpu,
               .recycles = recycle_share_ > 0},
              sample, forecasts);
  return std::exchange(found_, {});
}

// Growth on a GPU that the job has not opened is a neighbour's.
void VramDetector::ExplainMissingFigures(const DriverSample& sample, const DriverSample& at_start,
                                         const HasOpen& has_open) {
  for (const GpuSample& gpu : sample.gpus) {
    const UnexplainedUse then = UnexplainedOn(at_start.Find(gpu.index));
    const UnexplainedUse now = UnexplainedOn(&gpu);
    const bool is_listed = now.under_other_pids - then.under_other_pids > kUnexplained;
    const Bytes unlisted = now.under_none - then.under_none;
    if (!gpu.is_visible || (!is_listed && unlisted <= kUnexplained) ||
        !has_open(gpu.index).value_or(is_listed))
      continue;
    if (++unexplained_samples_ >= 2)
      Note({is_listed ? Reason::kOtherPids : Reason::kUnlistedGrowth, {}, gpu.index, unlisted});
    return;
  }
  unexplained_samples_ = 0;
}

void VramDetector::JudgeRank(MemorySnapshot snapshot, const DriverSample& sample, bool forecasts) {
  Rank& rank = ranks_.try_emplace(snapshot.rank, Rank{BudgetGauge(recycle_share_)}).first->second;
  for (const auto& [index, bytes] : snapshot.by_gpu) snapshot.usage.own += bytes;
  const Bytes used = snapshot.usage.own;
  const auto most =
      std::ranges::max_element(snapshot.by_gpu, {}, [](const auto& entry) { return entry.second; });
  const GpuSample& gpu = *sample.Find(most->first);
  const Amount& amount = budgets_[snapshot.rank];
  const Bytes budget = amount.Of(gpu.total.value_or(0));
  if (amount.share > 0 && (!gpu.total || gpu.has_mig)) Note({Reason::kUnknownSize});
  if (const auto startup = startups_.find(snapshot.rank); startup != startups_.end())
    rank.history.Follow(startup->second);
  rank.history.Add(sample.at, snapshot.usage);
  rank.by_gpu = snapshot.by_gpu;
  rank.gauge.Track(rank.history.size() == 1 ? 0 : used, budget, sample.at);

  std::optional<Bytes> room;
  if (gpu.total && gpu.used) room = *gpu.total - *gpu.used;
  const bool budget_is_nearer = budget > 0 && budget - used <= room.value_or(budget);
  if (budget_is_nearer) room = budget - used;
  rank.outlook = {used, budget, room};
  const std::optional<Leak> leak =
      forecasts && room > 0 ? rank.history.FindLeak(used + *room) : std::nullopt;
  if (leak && gate_.Admits(*leak)) {
    snapshot.trend = leak->trend;
    found_.emplace_back(
        LeakFound{snapshot,
                  *leak,
                  budget_is_nearer ? LeakFound::Limit::kBudget : LeakFound::Limit::kGpu,
                  budget,
                  {},
                  gpu.index});
  }

  if (budget <= 0) return;
  rank.samples_over = used > budget ? std::min(rank.samples_over + 1, 2) : 0;
  if (rank.samples_over == 1) return;  // one sample may list memory that is being freed
  if (const std::optional<Crossing> crossing = rank.gauge.Pass(used, budget)) {
    snapshot.trend = rank.history.RecentTrend();
    snapshot.onset = rank.history.OnsetOfUse();
    found_.emplace_back(BudgetCrossed{*crossing, snapshot, budget, enforces_,
                                      rank.gauge.ClimbedSteeply(sample.at)});
  }
}

Duration VramDetector::NextInterval() const {
  if (std::ranges::any_of(ranks_, [](const auto& entry) { return entry.second.samples_over == 1; }))
    return kIntervalToConfirm;
  return has_budget() ? kIntervalWithBudget : kIntervalWithoutBudget;
}

std::map<int, Outlook> VramDetector::Outlooks() const {
  std::map<int, Outlook> outlooks;
  for (const auto& [number, rank] : ranks_)
    (outlooks[number] = rank.outlook).bytes_per_second = rank.history.SteadyRate();
  return outlooks;
}

VramCurve VramDetector::CurveOf(int number) const {
  if (!ranks_.contains(number)) return {};
  const Rank& rank = ranks_.at(number);
  return {rank.by_gpu, rank.history.RecentTrend(), rank.history.FindLeak(rank.history.peak())};
}

}  // namespace rankrun
