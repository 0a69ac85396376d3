#include "supervisor/policy/detectors/forecast.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <random>

namespace rankrun {
namespace {

constexpr double kLimit = 40.0 * kGiB;
constexpr int kTraces = 300;
constexpr int kSamples = 1500;

// Memory as a share of the limit, over a time from 0 to 1. A leak's peaks reach the limit at 1.
class Trace {
 public:
  enum Shape { kSmooth, kSawtooth, kStaircase };

  Trace(int seed, bool leaks) : random_(seed), shape_(static_cast<Shape>(seed % 3)) {
    seconds_ = std::exp(Between(std::log(120.0), std::log(30 * 86400.0)));
    base_ = Between(0.05, leaks ? 0.6 : 0.7);
    warm_up_ = Between(0.002, 0.03);
    // Part of the base comes at once, and the rest as a cache fills, steadily or levelling off.
    // One that steadily took over a third of the room could not be told from a leak until it ends.
    cache_ = std::min(base_, 1 - base_) * Between(0, 0.35);
    cache_is_linear_ = seed % 2 == 0;
    period_ = Between(0.005, 0.06);
    tooth_ = shape_ == kSawtooth ? (1 - base_) * Between(0.05, 0.3) : 0;
    noise_ = (1 - base_) * Between(0.001, 0.015);
    onset_ = seed % 5 == 0 ? Between(0.1, 0.5) : 0;
    rate_ = leaks ? (1 - base_ - tooth_) / (1 - onset_) : 0;
  }

  double onset() const { return onset_; }
  double seconds() const { return seconds_; }

  Usage At(double time) {
    const double phase = std::fmod(time, period_);
    const double leak_time = shape_ == kSmooth ? time : time - phase + period_ / 2;
    const double filled =
        cache_is_linear_ ? std::min(time / warm_up_, 1.0) : 1 - std::exp(-time / warm_up_);
    const double spike = Between(0, 1) < 0.005 ? 0.1 : 0;
    const double share = base_ - cache_ * (1 - filled) + rate_ * std::max(leak_time - onset_, 0.0) +
                         tooth_ * phase / period_ + std::normal_distribution(0.0, noise_)(random_) +
                         spike;
    return {.own = static_cast<Bytes>(share * kLimit)};
  }

 private:
  double Between(double low, double high) {
    return std::uniform_real_distribution(low, high)(random_);
  }

  std::mt19937 random_;
  Shape shape_;
  bool cache_is_linear_;
  double seconds_, base_, warm_up_, cache_, period_, tooth_, noise_, onset_, rate_;
};

struct Flagged {
  double at;
  double predicted_left;
};

std::optional<Flagged> Play(Trace& trace) {
  History history;
  for (int sample = 0; sample < kSamples; ++sample) {
    const double time = static_cast<double>(sample) / kSamples;
    history.Add(Instant() + FromSeconds(time * trace.seconds()), trace.At(time));
    const std::optional<Leak> leak = sample % 8 == 0 ? history.FindLeak(kLimit) : std::nullopt;
    if (leak) return Flagged{time, ToSeconds(leak->time_to_limit) / trace.seconds()};
  }
  return std::nullopt;
}

TEST(Forecast, FlagsLeaksEarlyAndTimesThemWell) {
  int early = 0;
  std::vector<double> errors;
  for (int seed = 0; seed < kTraces; ++seed) {
    Trace trace(seed, true);
    const std::optional<Flagged> flagged = Play(trace);
    if (flagged && flagged->at > trace.onset() && flagged->at < (1 + trace.onset()) / 2) ++early;
    errors.push_back(flagged ? std::abs(flagged->predicted_left / (1 - flagged->at) - 1) : 1);
  }
  std::ranges::sort(errors);
  std::cout << early << " of " << kTraces << " flagged in time; median error "
            << errors[kTraces / 2] << "\n";
  EXPECT_GE(early, kTraces * 95 / 100);
  EXPECT_LT(errors[kTraces / 2], 0.2);
}

TEST(Forecast, LeavesHealthyJobsAlone) {
  int alarms = 0;
  for (int seed = 0; seed < kTraces; ++seed) {
    Trace trace(1000 + seed, false);
    alarms += Play(trace) ? 1 : 0;
  }
  std::cout << alarms << " false alarms in " << kTraces << "\n";
  EXPECT_LE(alarms, kTraces / 100);
}

TEST(Forecast, AMonthFitsInBoundedSpaceAndALateLeakIsStillSeen) {
  History history;
  Instant now;
  for (; now < Instant() + 30 * 24h; now += 5s) history.Add(now, {.own = kGiB});
  EXPECT_LE(history.size(), History::kMostSpans);
  EXPECT_FALSE(history.FindLeak(4 * kGiB));
  for (Bytes leaked = 0; leaked < 1400 * kMiB; leaked += kMiB, now += 1s) {
    history.Add(now, {.own = kGiB, .copied = leaked});
  }
  const std::optional<Leak> leak = history.FindLeak(4 * kGiB);
  ASSERT_TRUE(leak);
  EXPECT_NEAR(leak->trend.bytes_per_second, kMiB, 0.2 * kMiB);
  EXPECT_EQ(leak->trend.growth.copied, leak->trend.growth.total());
}

TEST(Forecast, IsRepeatedOnlyIfItWorsens) {
  ForecastGate gate;
  const auto admits = [&](double rate) { return gate.Admits({{.bytes_per_second = rate}}); };
  EXPECT_TRUE(admits(100));
  EXPECT_FALSE(admits(150));
  EXPECT_TRUE(admits(250));
}

}  // namespace
}  // namespace rankrun
