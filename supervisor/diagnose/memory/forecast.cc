#include "supervisor/diagnose/memory/forecast.h"

#include <algorithm>
#include <array>

namespace rankrun {
namespace {

constexpr Duration kFinestSpan = 200ms;
// A span may grow to this fraction of its age.
constexpr int kAgePerSpan = 24;
// Anything shorter could be loading.
constexpr Duration kShortestWindow = 6s;
constexpr Duration kShortestTrend = 3s;
constexpr double kShareOfRoom = 1.0 / 3;
// Until it levels off, a cache that fills looks just like a leak, and healthy jobs run at up to 80%
// of their limit.
constexpr double kShareOfLimit = 0.85;
constexpr Bytes kLeastGrowth = 8 * kMiB;

double Real(Bytes bytes) { return static_cast<double>(bytes); }

bool RisesSteadily(const std::array<Usage, 4>& lows, Bytes (*part)(const Usage&)) {
  const auto step = [&](int at) { return Real(part(lows.at(at + 1)) - part(lows.at(at))); };
  const double all = step(0) + step(1) + step(2);
  const bool levels_off = step(2) < 0.85 * step(0);
  return all >= Real(kLeastGrowth) && std::min({step(0), step(1), step(2)}) >= all / 6 &&
         !levels_off;
}

// Each part is judged by itself, since a leak in one often begins while a cache fills in another.
Usage SteadyGrowth(const std::array<Usage, 4>& lows) {
  Usage growth = Difference(lows[3], lows[0]);
  if (!RisesSteadily(lows, [](const Usage& one) { return one.own; }))
    growth.own = growth.pinned = 0;
  if (!RisesSteadily(lows, [](const Usage& one) { return one.shared; })) growth.shared = 0;
  if (!RisesSteadily(lows, [](const Usage& one) { return one.helpers + one.copied; }))
    growth.helpers = growth.copied = 0;
  return growth;
}

}  // namespace

void History::Span::Absorb(const Span& later) {
  high = std::max(high, later.high);
  if (later.low.total() >= low.total()) return;
  low = later.low;
  low_at = later.low_at;
}

void History::Add(Instant at, const Usage& usage) {
  latest_ = at;
  last_ = usage;
  peak_ = std::max(peak_, usage.total());
  const Span sample{at, at, usage, usage.total()};
  if (!spans_.empty() && at - spans_.back().start < kFinestSpan)
    return spans_.back().Absorb(sample);
  spans_.push_back(sample);
  for (int age_per_span = kAgePerSpan; spans_.size() > kMostSpans; age_per_span /= 2) {
    size_t kept = 0;
    for (size_t next = 1; next < spans_.size(); ++next) {
      const Instant end = next + 1 < spans_.size() ? spans_[next + 1].start : at;
      if ((end - spans_[kept].start) * age_per_span < at - end) {
        spans_[kept].Absorb(spans_[next]);
      } else {
        spans_[++kept] = spans_[next];
      }
    }
    spans_.resize(kept + 1);
  }
}

void History::AddAfterGap(Instant at, const Usage& usage) {
  constexpr int kSteps = 16;
  const Instant from = latest_;
  const Usage start = last_;
  const Usage change = Difference(usage, start);
  for (int step = 1; step < kSteps && !spans_.empty(); ++step) {
    Add(from + (at - from) * step / kSteps,
        {start.own + change.own * step / kSteps, start.helpers + change.helpers * step / kSteps,
         start.copied + change.copied * step / kSteps, start.shared + change.shared * step / kSteps,
         0, start.pinned + change.pinned * step / kSteps});
  }
  Add(at, usage);
}

std::optional<History::Span> History::Summarise(Instant from, Instant to) const {
  std::optional<Span> summary;
  for (auto span = std::ranges::lower_bound(spans_, from, {}, &Span::start);
       span != spans_.end() && span->start <= to; ++span) {
    if (!summary) summary = *span;
    summary->Absorb(*span);
  }
  return summary;
}

void History::Follow(const Startup& startup) {
  if (startup == startup_) return;
  startup_ = startup;
  std::erase_if(spans_, [&](const Span& span) { return span.start < startup.steps_began_at(); });
}

std::optional<Trend> History::FindTrend(Duration window) const {
  if (spans_.empty()) return std::nullopt;
  window = std::min(window, latest_ - spans_.front().start);
  const std::optional<Span> first = Summarise(latest_ - window, latest_ - window * 3 / 4);
  const std::optional<Span> last = Summarise(latest_ - window / 4, latest_);
  if (!first || !last || last->low_at <= first->low_at) return std::nullopt;
  const Usage growth = Difference(last->low, first->low);
  return Trend{window, Real(growth.total()) / ToSeconds(last->low_at - first->low_at), growth};
}

std::optional<Trend> History::RecentTrend() const {
  if (spans_.empty()) return std::nullopt;
  const Duration age = latest_ - spans_.front().start;
  const Bytes matters = last_.total() / 8;
  for (Duration window = kShortestTrend; window < age * 3 / 4; window = window * 5 / 4) {
    const std::optional<Trend> trend = FindTrend(window);
    // One tooth of a saw rises too, but hardly above those before it.
    const std::optional<Span> before = Summarise(spans_.front().start, latest_ - window);
    const std::optional<Span> last = Summarise(latest_ - window / 4, latest_);
    if (trend && before && last && trend->growth.total() >= matters &&
        last->low.total() - before->high >= matters / 2)
      return trend;
  }
  const std::optional<Trend> trend =
      age >= kShortestTrend / 2 ? FindTrend(age * 3 / 4) : std::nullopt;
  return trend && trend->growth.total() > last_.total() / 50 ? trend : std::nullopt;
}

Onset History::OnsetOfUse() const {
  const std::optional<Span> lately = Summarise(latest_ - 3s, latest_);
  if (!lately || last_.total() - lately->low.total() > last_.total() / 5)
    return Onset::kLastSeconds;
  if (latest_ - spans_.front().start >= 3s) return Onset::kEarlier;
  return startup_.steps_began_at() ? Onset::kStartUp : Onset::kLastSeconds;
}

std::optional<double> History::SteadyRate() const {
  const Duration age = spans_.empty() ? 0s : latest_ - spans_.front().start;
  const std::optional<Trend> trend = age >= 4s ? FindTrend(age / 2) : std::nullopt;
  if (!trend || std::abs(trend->growth.total()) < std::max(kMiB, last_.total() / 200))
    return std::nullopt;
  return trend->bytes_per_second;
}

std::optional<Leak> History::LeakOver(Duration window, Bytes limit) const {
  std::array<Span, 4> quarters;
  for (int at = 0; at < 4; ++at) {
    const Instant from = latest_ - window * (4 - at) / 4;
    const std::optional<Span> quarter = Summarise(from, from + window / 4);
    if (!quarter) return std::nullopt;
    quarters.at(at) = *quarter;
  }
  const auto low = [&](int at) { return Real(quarters.at(at).low.total()); };
  const double step = (low(3) - low(0)) / 3;
  const Usage growth =
      SteadyGrowth({quarters[0].low, quarters[1].low, quarters[2].low, quarters[3].low});
  if (growth.total() <= 0 || quarters[3].low_at <= quarters[0].low_at) return std::nullopt;
  // One tooth of a saw rises steadily too, but no higher than the tooth before it.
  const std::optional<Span> before = Summarise(latest_ - 2 * window, latest_ - window);
  if (before && Real(before->high) + step > Real(quarters[3].high)) return std::nullopt;

  const Trend trend{
      window, Real(growth.total()) / ToSeconds(quarters[3].low_at - quarters[0].low_at), growth};
  // The peaks meet the limit, not the floor. The second smallest leaves out lone spikes.
  std::array<double, 4> heights{};
  for (int at = 0; at < 4; ++at)
    heights.at(at) = std::max(Real(quarters.at(at).high) - low(at) - step, 0.0);
  std::ranges::sort(heights);
  const double ceiling = Real(limit) - heights[1];
  const double floor_now =
      std::min(low(3) + trend.bytes_per_second * ToSeconds(latest_ - quarters[3].low_at),
               Real(spans_.back().low.total()));
  const double seconds_left = std::max(ceiling - floor_now, 0.0) / trend.bytes_per_second;
  if (floor_now + heights[1] < kShareOfLimit * Real(limit)) return std::nullopt;
  const double risen = floor_now - low(0);
  const double risen_steadily = risen - (3 * step - Real(growth.total()));
  if (std::min(risen, risen_steadily / 0.9) < kShareOfRoom * (ceiling - low(0)))
    return std::nullopt;
  return Leak{trend, FromSeconds(seconds_left), is_starting_up()};
}

std::optional<Leak> History::FindLeak(Bytes limit) const {
  if (spans_.empty() || Real(peak_) < kShareOfLimit * Real(limit)) return std::nullopt;
  // The longest window that fits leaves out the warm-up, and spans the most teeth.
  for (Duration window = latest_ - spans_.front().start; window >= kShortestWindow;
       window = window * 9 / 10) {
    if (std::optional<Leak> leak = LeakOver(window, limit)) return leak;
  }
  return std::nullopt;
}

bool ForecastGate::Due(Instant now, Duration age) {
  if (now - looked_at_ < std::clamp<Duration>(age / 200, 500ms, 30s)) return false;
  looked_at_ = now;
  return true;
}

bool ForecastGate::Admits(const Leak& leak) {
  if (leak.trend.bytes_per_second < 2 * said_rate_) return false;
  said_rate_ = leak.trend.bytes_per_second;
  return true;
}

}  // namespace rankrun
