#include "supervisor/monitors/straggler_monitor.h"

#include <algorithm>

#include "host/net/net.h"
#include "supervisor/nodes/plan_json.h"
#include "supervisor/nodes/sample_json.h"
#include "supervisor/report/straggler_diagnosis.h"

namespace rankrun {

namespace {

constexpr size_t kMostNoticesAtOnce = 3;

// Each node's answer costs the first node's loop some time.
Duration TimeBetweenQuestions(int nodes) {
  return nodes == 1 ? 2s : std::max<Duration>(5s, 50ms * nodes);
}

}  // namespace

StragglerMonitor::StragglerMonitor(const CollectiveMonitor& collectives, ActivityMonitor& activity,
                                   const GpuMonitor& gpus, ClusterQuery& query,
                                   RunReporter& reporter)
    : collectives_(collectives),
      activity_(activity),
      gpus_(gpus),
      query_(query),
      reporter_(reporter) {
  query.Offer("pace", [this](const ClusterQuery::Reply& reply) { reply(Encode(Sample())); });
  query.Hear("delays", [this](const Json& news) { OnDelays(Decoded<std::vector<Delay>>(news)); });
  query.Hear("straggler",
             [this](const Json& news) { reporter_.PrintNotice({Decoded<Cause>(news)}); });
}

void StragglerMonitor::BeginAttempt(const Attempt& attempt, const action::StartAttempt& start) {
  attempt_ = &attempt;
  start_ = start;
  named_.clear();
  delays_.clear();
  delayed_.clear();
  throttling_.clear();
}

void StragglerMonitor::NoteThrottling() {
  const DriverSample& sample = gpus_.latest();
  if (std::exchange(gpus_sampled_at_, sample.at) == sample.at) return;
  for (const ActivityMonitor::Rank& rank : activity_.Ranks()) {
    int64_t reasons = 0;
    for (const GpuSample& gpu : sample.gpus) {
      if (std::ranges::any_of(gpu.users, [&](const GpuUser& user) {
            return rank.is_inner ? user.rank && user.pid == rank.pid : user.rank == rank.slot;
          }))
        reasons |= gpu.throttle_reasons;
    }
    throttling_[rank.rank].Add(reasons, sample.at);
  }
}

void StragglerMonitor::Look() {
  if (!collectives_.logs().empty()) NoteThrottling();
  const Instant now = Clock::now();
  if (start_.placement.node_rank != 0 || collectives_.logs().empty() || now < ask_at_ ||
      !attempt_->is_undisturbed() || start_.is_preflight)
    return;
  const Duration interval = TimeBetweenQuestions(start_.placement.nodes);
  ask_at_ = now + interval;
  query_.Ask("pace", interval / 2, [this, round = start_.round](const auto& answers) {
    if (round == start_.round && attempt_->is_undisturbed()) Judge(Joined<PaceSample>(answers));
  });
}

std::vector<PaceSample> StragglerMonitor::Sample() const {
  std::vector<PaceSample> samples;
  for (const ActivityMonitor::Rank& rank : activity_.Ranks()) {
    const TallyLog* log = collectives_.LogOf(rank);
    if (log == nullptr || !rank.is_running || Clock::now() - log->latest().at > TallyLog::kSlice)
      continue;
    samples.push_back({rank.rank, rank.local_rank, HostName(), rank.pid, log->Slices(),
                       log->BusiestLines(),
                       throttling_.contains(rank.rank) ? throttling_.at(rank.rank).Lasting() : 0});
  }
  return samples;
}

void StragglerMonitor::Judge(const std::vector<PaceSample>& samples) {
  const std::vector<Delay> delays = MeasureDelays(samples);
  if (!delays.empty() || !delays_.empty()) query_.Tell("delays", Encode(delays));
  size_t notices = 0;
  for (const Straggler& straggler : FindStragglers(samples)) {
    const bool is_known = std::ranges::any_of(
        straggler.ranks, [&](const PaceSample& one) { return named_.contains(one.rank); });
    for (const PaceSample& one : straggler.ranks) named_.insert(one.rank);
    if (is_known || ++notices > kMostNoticesAtOnce) continue;
    Cause cause = Describe(straggler);
    cause.after = Clock::now() - attempt_->started_at();
    query_.Tell("straggler", Encode(cause));
  }
}

void StragglerMonitor::OnDelays(const std::vector<Delay>& delays) {
  const Instant now = Clock::now();
  const Duration since = std::min(now - std::exchange(delays_at_, now),
                                  2 * TimeBetweenQuestions(start_.placement.nodes));
  delays_.clear();
  for (const auto& [rank, share] : delays) {
    delays_[rank] = std::clamp(share, 0.0, 1.0);
    delayed_[rank] += FromSeconds(delays_[rank] * ToSeconds(since));
  }
}

std::optional<RankPace> StragglerMonitor::PaceOf(const ActivityMonitor::Rank& rank) const {
  const TallyLog* log = collectives_.LogOf(rank);
  if (log == nullptr) return std::nullopt;
  const bool is_telling = Clock::now() - log->latest().at < TallyLog::kSlice && rank.is_running;
  return RankPace{rank.rank, log->total(), is_telling ? log->Lately() : TimeSpent(),
                  delays_.contains(rank.rank) ? delays_.at(rank.rank) : 0,
                  delayed_.contains(rank.rank) ? delayed_.at(rank.rank) : 0s};
}

std::vector<RankPace> StragglerMonitor::Paces() const {
  std::vector<RankPace> paces;
  for (const ActivityMonitor::Rank& rank : activity_.Ranks()) {
    if (const std::optional<RankPace> pace = PaceOf(rank)) paces.push_back(*pace);
  }
  return paces;
}

}  // namespace rankrun
