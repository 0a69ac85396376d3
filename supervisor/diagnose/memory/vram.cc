#include "supervisor/diagnose/memory/vram.h"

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

std::map<int, Bytes> HeldBy(const RankId& rank, const DriverSample& sample) {
  std::map<int, Bytes> by_gpu;
  for (const GpuSample& gpu : sample.gpus) {
    for (const GpuUser& user : gpu.users) {
      if (user.used && user.IsOf(rank)) by_gpu[gpu.index] += *user.used;
    }
  }
  return by_gpu;
}

const GpuSample& MostUsed(const std::map<int, Bytes>& by_gpu, const DriverSample& sample) {
  return *sample.Find(
      std::ranges::max_element(by_gpu, {}, [](auto& one) { return one.second; })->first);
}

}  // namespace

void VramDetector::CannotEnforce(VramUnenforced why, Step& step) {
  if (spec_.has_vram_budget() && !std::exchange(is_unenforced_, true))
    step.findings.emplace_back(std::move(why));
}

std::vector<VramDetector::Alarm> VramDetector::Next(const NodeSnapshot& node, Step& step) {
  if (node.NewsOf<news::AttemptBegan>()) uses_.clear();
  if (const auto* why = node.NewsOf<VramUnenforced>()) CannotEnforce(*why, step);
  const auto* sampled = node.NewsOf<news::GpusSampled>();
  // A preflight fills the GPU on purpose.
  if (sampled == nullptr || sampled->is_of_release || node.attempt.is_preflight) return {};
  const DriverSample& sample = node.gpus;
  for (const GpuSample& gpu : sample.gpus) {
    if (gpu.is_visible && !gpu.listing_problem.empty())
      CannotEnforce({Reason::kListingFails, gpu.listing_problem, gpu.index}, step);
    if (std::ranges::any_of(gpu.users,
                            [](const GpuUser& user) { return user.owner && !user.used; }))
      CannotEnforce({Reason::kNoFigures}, step);
  }
  // A command that has started no ranks on a GPU is its own.
  const bool is_divided = std::ranges::any_of(node.started_by_command(), [&](const Rank& rank) {
    return !HeldBy(rank.id, sample).empty();
  });
  const bool forecasts = gate_.Due(sample.at, sample.at - node.attempt.started_at);
  std::vector<Alarm> alarms;
  for (const Rank& rank : node.rows) {
    std::map<int, Bytes> by_gpu = HeldBy(rank.id, sample);
    if (by_gpu.empty()) {
      if (const auto use = uses_.find(rank.id.row); use != uses_.end())
        use->second.outlook.used = use->second.samples_over = 0;
      continue;
    }
    const bool has_budget = rank.id.is_tree() != (is_divided && spec_.per_inner_rank);
    const Amount amount = has_budget ? spec_.max_vram[rank.id.local_rank] : Amount();
    const GpuSample& gpu = MostUsed(by_gpu, sample);
    if (amount.share > 0 && (!gpu.total || gpu.has_mig))
      CannotEnforce({Reason::kUnknownSize}, step);
    uses_.try_emplace(rank.id.row, Use{BudgetGauge(spec_.recycle_share)}).first->second.by_gpu =
        std::move(by_gpu);
    Judge(rank, amount, sample, forecasts, alarms);
  }
  // A GPU's limit is forecast for the rank that fills it, and not for the whole command.
  std::erase_if(alarms, [&](const Alarm& alarm) {
    const auto* found = std::get_if<LeakFound>(&alarm);
    return is_divided && found && found->use.of.is_tree() && found->limit == LeakFound::Limit::kGpu;
  });
  if (uses_.empty()) ExplainMissingFigures(node, step);
  const bool is_unconfirmed =
      std::ranges::any_of(uses_, [](const auto& use) { return use.second.samples_over == 1; });
  step.requests.emplace_back(request::SampleGpus{is_unconfirmed ? kIntervalToConfirm
                                                 : spec_.has_vram_budget()
                                                     ? kIntervalWithBudget
                                                     : kIntervalWithoutBudget});
  return alarms;
}

// Growth on a GPU that the job has not opened is a neighbour's.
void VramDetector::ExplainMissingFigures(const NodeSnapshot& node, Step& step) {
  for (const GpuSample& gpu : node.gpus.gpus) {
    const UnexplainedUse then =
        UnexplainedOn(node.gpus_at_start ? node.gpus_at_start->Find(gpu.index) : nullptr);
    const UnexplainedUse now = UnexplainedOn(&gpu);
    const bool is_listed = now.under_other_pids - then.under_other_pids > kUnexplained;
    const Bytes unlisted = now.under_none - then.under_none;
    if (!gpu.is_visible || (!is_listed && unlisted <= kUnexplained) ||
        !gpu.is_open_in_job.value_or(is_listed))
      continue;
    if (++unexplained_samples_ >= 2)
      CannotEnforce(
          {is_listed ? Reason::kOtherPids : Reason::kUnlistedGrowth, {}, gpu.index, unlisted},
          step);
    return;
  }
  unexplained_samples_ = 0;
}

void VramDetector::Judge(const Rank& rank, const Amount& amount, const DriverSample& sample,
                         bool forecasts, std::vector<Alarm>& alarms) {
  using enum LeakFound::Limit;
  auto& [gauge, history, by_gpu, samples_over, outlook, forecast] = uses_.at(rank.id.row);
  MemoryUse use{.resource = Resource::kVram, .of = rank.id, .by_gpu = by_gpu};
  for (const auto& [index, bytes] : by_gpu) use.usage.own += bytes;
  const Bytes used = use.usage.own;
  const GpuSample& gpu = MostUsed(by_gpu, sample);
  const Bytes budget = amount.Of(gpu.total.value_or(0));

  history.Follow(rank.startup);
  history.Add(sample.at, use.usage);
  gauge.Track(history.size() == 1 ? 0 : used, budget, sample.at);
  std::optional<Bytes> room;
  if (gpu.total && gpu.used) room = *gpu.total - *gpu.used;
  const bool budget_is_nearer = budget > 0 && budget - used <= room.value_or(budget);
  if (budget_is_nearer) room = budget - used;
  outlook = {used, budget, room};
  if (const auto leak = forecasts && room > 0 ? history.FindLeak(used + *room) : std::nullopt) {
    use.trend = leak->trend;
    forecast = leak;
    alarms.emplace_back(
        LeakFound{use, *leak, budget_is_nearer ? kBudget : kGpu, budget, {}, gpu.index});
  }

  samples_over = budget > 0 && used > budget ? std::min(samples_over + 1, 2) : 0;
  if (budget <= 0 || samples_over == 1) return;  // one sample may list memory that is being freed
  if (const std::optional<Crossing> crossing = gauge.Pass(used, budget)) {
    use.trend = history.RecentTrend();
    use.onset = history.OnsetOfUse();
    alarms.emplace_back(
        BudgetCrossed{*crossing, use, budget, spec_.enforces, gauge.ClimbedSteeply(sample.at)});
  }
}

std::optional<Outlook> VramDetector::OutlookOf(int row) const {
  if (!uses_.contains(row)) return std::nullopt;
  Outlook outlook = uses_.at(row).outlook;
  outlook.bytes_per_second = uses_.at(row).history.SteadyRate();
  return outlook;
}

VramCurve VramDetector::CurveOf(int row) const {
  if (!uses_.contains(row)) return {};
  const Use& use = uses_.at(row);
  return {use.by_gpu,
          use.history.RecentTrend(),
          use.history.FindLeak(use.history.peak()),
          {},
          use.forecast};
}

}  // namespace rankrun
