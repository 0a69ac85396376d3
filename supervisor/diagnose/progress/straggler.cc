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
// A wait in a collective may overlap the GPU's own work, and so overstate the cost.
constexpr double kLeastCostOfGpu = 0.20;

template <typename Value>
size_t MiddleBy(const std::vector<PaceSample>& samples, Value value_of) {
  std::vector<size_t> order(samples.size());
  std::iota(order.begin(), order.end(), 0);
  const auto middle = order.begin() + std::ssize(order) / 2;
  std::ranges::nth_element(order, middle, {}, value_of);
  return *middle;
}

// The ranks' time over some of their slices.
class Window {
 public:
  Window(const std::vector<PaceSample>& samples, size_t first, size_t end)
      : spent_(samples.size()) {
    for (size_t at = 0; at < samples.size(); ++at) {
      for (size_t slice = first; slice < end; ++slice) spent_[at].Add(samples[at].slices[slice]);
    }
    usual_ = MiddleBy(samples, [&](size_t at) { return WaitOf(at); });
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

  const auto line = std::ranges::max_element(slowest.lines, {}, [&](const LineTime& one) {
    return ToSeconds(one.time) - ShareAt(usual_rank, one);
  });
  if (line != slowest.lines.end() &&
      accounts(kOwnCode, ToSeconds(line->time), ShareAt(usual_rank, *line)))
    straggler.line = *line;
}

// Workers that are faster than the job have a batch ready. If a usual rank waits for its own too,
// the late rank's may be no slower, and have merely begun last.
bool AreAllShortOfData(const Straggler& late, const PaceSample& usual) {
  return late.reason == Straggler::Reason::kLoader && usual.has_loader_workers &&
         late.usual_share >= kLeastCost / 2;
}

// By its timings if all have some, and else by the clock of a GPU that alone is throttled.
std::vector<Straggler> FindSlowGpus(const std::vector<PaceSample>& samples) {
  if (SlicesOfAll(samples) < kLeastSlices) return {};
  const Window window(samples, 0, kLeastSlices);
  const bool is_timed =
      std::ranges::any_of(samples, [](const PaceSample& one) { return !one.timings.empty(); });
  const auto timing = [&](size_t at, size_t age) {
    return std::min(samples[at].timings[age], 1.0);
  };
  const auto clock = [&](size_t at) { return samples[at].clock.value_or(GpuClock()); };
  if (is_timed && std::ranges::any_of(samples, [](const PaceSample& one) {
        return one.timings.size() < kLeastSlices;
      }))
    return {};
  const GpuClock usual_clock = clock(MiddleBy(samples, [&](size_t at) { return clock(at).mhz; }));
  const size_t usual = is_timed ? MiddleBy(samples, [&](size_t at) { return timing(at, 1); }) : 0;
  std::vector<Straggler> slow;
  for (size_t at = 0; at < samples.size(); ++at) {
    double cost = 0;
    for (size_t age = 0; is_timed && age < kLeastSlices; ++age) {
      const double share = timing(usual, age) - timing(at, age);
      cost += share < kLeastCost ? -1 : share / kLeastSlices;
    }
    const TimeSpent& spent = window.of(at);
    // Under load, every GPU may be at its power limit.
    if ((clock(at).throttle_reasons & ~usual_clock.throttle_reasons) != 0 && clock(at).mhz > 0 &&
        usual_clock.mhz > 0 && spent.collectives > 0) {
      const double by_clock =
          std::min(spent.ShareOf(spent.waited), 1.0) * (1 - 1.0 * clock(at).mhz / usual_clock.mhz);
      if (!is_timed || (by_clock >= kLeastCostOfGpu && by_clock < cost)) cost = by_clock;
    }
    // A GPU whose host is late has short collectives too.
    if (cost < kLeastCostOfGpu || window.DelayBy(at) > cost / 4) continue;
    slow.push_back({.id = samples[at].id,
                    .cost = cost,
                    .over = spent.lasted,
                    .reason = Straggler::Reason::kGpu,
                    .clock = samples[at].clock,
                    .usual_clock = usual_clock,
                    .is_timed = is_timed});
  }
  // In a mesh, the ranks that wait for it in one group keep their other groups waiting.
  const double most = slow.empty() ? 0 : std::ranges::max(slow, {}, &Straggler::cost).cost;
  std::erase_if(slow, [&](const Straggler& one) { return one.cost < most - kLeastCost; });
  return slow;
}

std::vector<Straggler> ByHost(const std::vector<PaceSample>& samples, std::vector<Straggler> slow) {
  std::ranges::sort(slow, std::greater(), &Straggler::cost);
  std::vector<Straggler> stragglers;
  std::map<std::string, size_t> places;
  for (Straggler& one : slow) {
    const RankId id = one.id;
    one.ranks = {id.rank};
    const auto [place, is_first] = places.try_emplace(id.host, stragglers.size());
    if (is_first) {
      stragglers.push_back(std::move(one));
      continue;
    }
    Straggler& host = stragglers[place->second];
    host.ranks.insert(id.rank);
    host.is_whole_host =
        std::ssize(host.ranks) ==
        std::ranges::count(samples, id.host, [](const PaceSample& other) { return other.id.host; });
  }
  return stragglers;
}

// Each node's answer costs the first node's loop some time.
Duration TimeBetweenQuestions(int nodes) {
  return nodes == 1 ? 2s : std::max<Duration>(5s, 50ms * nodes);
}

}  // namespace

void ClockLog::Add(const GpuSample& gpu, Instant now) {
  samples_.emplace_back(now, GpuClock{gpu.index, gpu.mhz, gpu.throttle_reasons});
  while (now - samples_.front().first > 30s) samples_.pop_front();
}

GpuClock ClockLog::Lasting() const {
  std::vector<GpuClock> clocks;
  for (const auto& [at, clock] : samples_) clocks.push_back(clock);
  std::ranges::sort(clocks, {}, &GpuClock::mhz);
  return clocks.at(clocks.size() / 2);
}

Delays MeasureDelays(const std::vector<PaceSample>& samples) {
  Delays delays;
  const size_t slices = std::min(SlicesOfAll(samples), kLeastSlices);
  if (slices == 0) return delays;
  const Window window(samples, 0, slices);
  for (size_t at = 0; at < samples.size(); ++at) {
    if (window.StandsOut(at)) delays[samples[at].id.rank] = window.DelayBy(at);
  }
  for (const Straggler& one : FindSlowGpus(samples)) delays[one.id.rank] = one.cost;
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
    std::vector<Straggler> slow;
    std::map<std::string, bool> has_certain;
    for (const size_t at : steady) has_certain[samples[at].id.host] |= is_certain(at);
    for (const size_t at : steady) {
      if (!has_certain[samples[at].id.host] || !window.StandsOut(at)) continue;
      slow.push_back(
          {.id = samples[at].id, .cost = window.DelayBy(at), .over = window.of(at).lasted});
      const PaceSample& usual = samples[window.usual()];
      Explain(slow.back(), window.of(at), window.of(window.usual()), samples[at], usual);
      if (AreAllShortOfData(slow.back(), usual)) slow.pop_back();
    }
    if (!slow.empty()) return ByHost(samples, std::move(slow));
  }
  return ByHost(samples, FindSlowGpus(samples));
}

void PaceWatch::Next(const NodeSnapshot& node, Instant now, Step& step) {
  const Duration interval = TimeBetweenQuestions(node.attempt.placement.nodes);
  if (const auto* delays = node.NewsOf<Delays>()) {
    const Duration since = std::min(now - std::exchange(delays_at_, now), 2 * interval);
    for (auto& [rank, share] : delays_ = *delays)
      delayed_[rank] += FromSeconds((share = std::clamp(share, 0.0, 1.0)) * ToSeconds(since));
  }
  if (const auto* notice = node.NewsOf<Notice>(); notice && notice->cause.Find<Straggler>()) {
    const Straggler& slow = *notice->cause.Find<Straggler>();
    was_node_slow_ |=
        slow.id.node == node.attempt.placement.node_rank &&
        (slow.reason == Straggler::Reason::kGpu || slow.reason == Straggler::Reason::kCores ||
         (slow.is_whole_host && slow.ranks.size() > 1));
    step.findings.emplace_back(*notice);
  }
  if (!node.counts_collectives() || !node.attempt.trains()) return;
  for (const Rank& rank :
       node.NewsOf<news::GpusSampled>() ? node.ranks() : std::span<const Rank>()) {
    if (const GpuSample* gpu = node.gpus.GpuOf(rank.id)) clocks_[rank.id.row].Add(*gpu, now);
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
    samples.push_back({rank.id, log->Slices(), log->BusiestLines(), log->timings(),
                       clocks_.contains(rank.id.row)
                           ? std::optional(clocks_.at(rank.id.row).Lasting())
                           : std::nullopt,
                       !LoadersOf(node.pythons, rank.python).empty()});
  }
  return samples;
}

std::optional<RankPace> PaceWatch::PaceOf(const Rank& rank, const NodeSnapshot& node,
                                          Instant now) const {
  const TallyLog* log = node.TalliesOf(rank);
  if (log == nullptr || !HasGroup(*node.Python(rank.python))) return std::nullopt;
  const int number = rank.id.rank;
  const bool is_telling = now - log->latest().at < TallyLog::kSlice && rank.is_running;
  return RankPace{number, log->total(), is_telling ? log->Lately() : TimeSpent(), DelayBy(number),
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
