#include "supervisor/diagnose/progress/straggler.h"

#include <cmath>
#include <numeric>

namespace rankrun {

namespace {

constexpr size_t kMostNoticesAtOnce = 3;
// A straggler costs the job this share, and is late in each of so many slices. So ranks that take
// turns at being last are not named.
constexpr double kLeastCost = 0.10;
constexpr size_t kLeastSlices = 3;
constexpr double kGlancesPerSecond = 16;

// The ranks' time over some of their slices.
class Window {
 public:
  Window(const std::vector<PaceSample>& samples, size_t first, size_t end)
      : spent_(samples.size()) {
    for (size_t at = 0; at < samples.size(); ++at) {
      for (size_t slice = first; slice < end; ++slice) spent_[at].Add(samples[at].slices[slice]);
    }
    std::vector<size_t> order(samples.size());
    std::iota(order.begin(), order.end(), 0);
    const auto middle = order.begin() + std::ssize(order) / 2;
    std::ranges::nth_element(order, middle, {}, [&](size_t at) { return WaitOf(at); });
    usual_ = *middle;
  }

  const TimeSpent& of(size_t at) const { return spent_[at]; }
  size_t usual() const { return usual_; }
  double DelayBy(size_t at) const { return WaitOf(usual_) - WaitOf(at); }
  // The standard error of that, as waits are counted by glances.
  double NoiseOf(size_t at) const { return std::sqrt(VarianceOf(at) + VarianceOf(usual_)); }
  // The more ranks there are, the further one of them strays by chance.
  bool StandsOut(size_t at) const {
    return DelayBy(at) > (4 + std::log(static_cast<double>(spent_.size())) / 5) * NoiseOf(at);
  }

 private:
  double WaitOf(size_t at) const { return std::min(spent_[at].ShareOf(spent_[at].waited), 1.0); }
  double VarianceOf(size_t at) const {
    const double share = std::clamp(WaitOf(at), 0.01, 0.99);
    return share * (1 - share) / (kGlancesPerSecond * std::max(ToSeconds(spent_[at].lasted), 1.0));
  }

  std::vector<TimeSpent> spent_;
  size_t usual_ = 0;
};

size_t SlicesOfAll(const std::vector<PaceSample>& samples) {
  size_t slices = samples.size() < 2 ? 0 : SIZE_MAX;
  for (const PaceSample& sample : samples) slices = std::min(slices, sample.slices.size());
  return slices;
}

double ShareAt(const PaceSample& sample, const LineTime& line) {
  for (const LineTime& one : sample.lines) {
    if (one.line == line.line && one.file == line.file) return ToSeconds(one.time);
  }
  return 0;
}

// A reason must account for half of the cost.
void Explain(Straggler& straggler, const TimeSpent& own, const TimeSpent& usual,
             const PaceSample& slowest, const PaceSample& usual_rank) {
  using enum Straggler::Reason;
  const auto accounts = [&](Straggler::Reason reason, double share, double usual_share) {
    if (share - usual_share < straggler.cost / 2) return false;
    straggler.reason = reason;
    straggler.share = std::min(share, 1.0);
    straggler.usual_share = usual_share;
    return true;
  };

  if (accounts(kCores, own.ShareOf(own.queued), usual.ShareOf(usual.queued)) ||
      accounts(kLoader, own.ShareOf(own.loading), usual.ShareOf(usual.loading)))
    return;
  // Under load, every GPU may be at its power limit.
  straggler.throttle_reasons = slowest.throttle_reasons & ~usual_rank.throttle_reasons;
  if (straggler.throttle_reasons != 0) straggler.reason = kThrottled;
  const auto line = std::ranges::max_element(slowest.lines, {}, [&](const LineTime& one) {
    return ToSeconds(one.time) - ShareAt(usual_rank, one);
  });
  if (line != slowest.lines.end() &&
      accounts(kOwnCode, ToSeconds(line->time), ShareAt(usual_rank, *line)))
    straggler.line = *line;
}

std::vector<Straggler> ByHost(const std::vector<PaceSample>& samples, std::vector<size_t> slow,
                              const Window& window) {
  std::ranges::sort(slow, std::greater(), [&](size_t at) { return window.DelayBy(at); });
  std::vector<Straggler> stragglers;
  std::map<std::string, size_t> places;
  for (const size_t at : slow) {
    const PaceSample& sample = samples[at];
    Straggler one{sample.id, {sample.id.rank}, false, window.DelayBy(at), window.of(at).lasted};
    Explain(one, window.of(at), window.of(window.usual()), sample, samples[window.usual()]);
    const auto [place, is_first] = places.try_emplace(sample.id.host, stragglers.size());
    if (is_first) {
      stragglers.push_back(std::move(one));
      continue;
    }
    Straggler& host = stragglers[place->second];
    host.ranks.insert(sample.id.rank);
    host.is_whole_host = std::ssize(host.ranks) ==
                         std::ranges::count(samples, sample.id.host,
                                            [](const PaceSample& other) { return other.id.host; });
  }
  return stragglers;
}

// Each node's answer costs the first node's loop some time.
Duration TimeBetweenQuestions(int nodes) {
  return nodes == 1 ? 2s : std::max<Duration>(5s, 50ms * nodes);
}

}  // namespace

void ThrottleLog::Add(int64_t reasons, Instant now) {
  samples_.emplace_back(now, reasons);
  while (now - samples_.front().first > 30s) samples_.pop_front();
}

int64_t ThrottleLog::Lasting() const {
  int64_t lasting = 0;
  for (int64_t reason = 1; reason < 0x100; reason *= 2) {
    const auto holds = [&](const auto& sample) { return (sample.second & reason) != 0; };
    if (2 * std::ranges::count_if(samples_, holds) > std::ssize(samples_)) lasting |= reason;
  }
  return lasting;
}

Delays MeasureDelays(const std::vector<PaceSample>& samples) {
  Delays delays;
  const size_t slices = std::min(SlicesOfAll(samples), kLeastSlices);
  if (slices == 0) return delays;
  const Window window(samples, 0, slices);
  for (size_t at = 0; at < samples.size(); ++at) {
    if (window.StandsOut(at)) delays[samples[at].id.rank] = window.DelayBy(at);
  }
  return delays;
}

std::vector<Straggler> FindStragglers(const std::vector<PaceSample>& samples) {
  // Those that have been last in every slice so far, while the job went on.
  std::vector<size_t> steady(samples.size());
  std::iota(steady.begin(), steady.end(), 0);
  for (size_t slices = 1; slices <= SlicesOfAll(samples); ++slices) {
    const Window slice(samples, slices - 1, slices);
    std::erase_if(steady, [&](size_t at) {
      return slice.DelayBy(at) < kLeastCost / 2 || slice.of(at).collectives == 0;
    });
    if (slices < kLeastSlices) continue;
    const Window window(samples, 0, slices);
    const auto is_certain = [&](size_t at) {
      return window.StandsOut(at) && window.DelayBy(at) - window.NoiseOf(at) > kLeastCost;
    };
    // Beside one that is certain, its neighbours need only stand out.
    std::vector<size_t> slow;
    std::map<std::string, bool> has_certain;
    for (const size_t at : steady) has_certain[samples[at].id.host] |= is_certain(at);
    std::ranges::copy_if(steady, std::back_inserter(slow), [&](size_t at) {
      return has_certain[samples[at].id.host] && window.StandsOut(at);
    });
    if (!slow.empty()) return ByHost(samples, std::move(slow), window);
  }
  return {};
}

void PaceWatch::Next(const NodeSnapshot& node, Instant now, Step& step) {
  const Duration interval = TimeBetweenQuestions(node.attempt.placement.nodes);
  if (const auto* delays = node.NewsOf<Delays>()) {
    const Duration since = std::min(now - std::exchange(delays_at_, now), 2 * interval);
    for (auto& [rank, share] : delays_ = *delays)
      delayed_[rank] += FromSeconds((share = std::clamp(share, 0.0, 1.0)) * ToSeconds(since));
  }
  if (const auto* notice = node.NewsOf<Notice>(); notice && notice->cause.Find<Straggler>())
    step.findings.emplace_back(*notice);
  if (!node.counts_collectives() || !node.attempt.trains()) return;
  for (const Rank& rank :
       node.NewsOf<news::GpusSampled>() ? node.ranks() : std::span<const Rank>()) {
    int64_t reasons = 0;
    for (const GpuSample& gpu : node.gpus.gpus) {
      if (std::ranges::any_of(gpu.users, [&](const GpuUser& user) { return user.IsOf(rank.id); }))
        reasons |= gpu.throttle_reasons;
    }
    throttling_[rank.id.row].Add(reasons, now);
  }
  if (const Survey* survey = node.SurveyOf(Survey::Topic::kPace))
    Judge(survey->paces, now - node.attempt.started_at, step);
  if (node.attempt.placement.node_rank != 0 || !node.NewsOf<news::RanksSampled>() || now < ask_at_)
    return;
  ask_at_ = now + interval;
  step.Ask(Survey::Topic::kPace, interval / 2);
}

void PaceWatch::Judge(const std::vector<PaceSample>& samples, Duration after, Step& step) {
  const Delays delays = MeasureDelays(samples);
  if (!delays.empty() || !delays_.empty()) step.requests.emplace_back(Bulletin(delays));
  size_t notices = 0;
  for (const Straggler& straggler : FindStragglers(samples)) {
    const bool is_known =
        std::ranges::any_of(straggler.ranks, [&](int rank) { return named_.contains(rank); });
    named_.insert(straggler.ranks.begin(), straggler.ranks.end());
    if (is_known || ++notices > kMostNoticesAtOnce) continue;
    step.requests.emplace_back(Bulletin(Notice{{.kind = CauseKind::kStraggler,
                                                .exit_code = 0,
                                                .rank = straggler.id,
                                                .after = after,
                                                .facts = {straggler}}}));
  }
}

std::vector<PaceSample> PaceWatch::Sample(const NodeSnapshot& node, Instant now) const {
  std::vector<PaceSample> samples;
  for (const Rank& rank : node.ranks()) {
    const TallyLog* log = node.TalliesOf(rank);
    if (log == nullptr || !rank.is_running || now - log->latest().at > TallyLog::kSlice) continue;
    samples.push_back(
        {rank.id, log->Slices(), log->BusiestLines(),
         throttling_.contains(rank.id.row) ? throttling_.at(rank.id.row).Lasting() : 0});
  }
  return samples;
}

std::optional<RankPace> PaceWatch::PaceOf(const Rank& rank, const NodeSnapshot& node,
                                          Instant now) const {
  const TallyLog* log = node.TalliesOf(rank);
  if (log == nullptr) return std::nullopt;
  const int number = rank.id.rank;
  const bool is_telling = now - log->latest().at < TallyLog::kSlice && rank.is_running;
  return RankPace{number, log->total(), is_telling ? log->Lately() : TimeSpent(),
                  delays_.contains(number) ? delays_.at(number) : 0,
                  delayed_.contains(number) ? delayed_.at(number) : 0s};
}

std::vector<RankPace> PaceWatch::Paces(const NodeSnapshot& node, Instant now) const {
  std::vector<RankPace> paces;
  for (const Rank& rank : node.ranks()) {
    if (const std::optional<RankPace> pace = PaceOf(rank, node, now)) paces.push_back(*pace);
  }
  return paces;
}

}  // namespace rankrun
