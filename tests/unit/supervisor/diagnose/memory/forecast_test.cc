#include "supervisor/diagnose/memory/forecast.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>

namespace rankrun {
namespace {

// A line of bench/forecast/record.py.
struct Curve {
  std::string name;
  std::string leaking_part;
  double steps_began = 0;
  std::vector<std::pair<double, Usage>> samples;

  auto Peak() const {
    return *std::ranges::max_element(samples, {}, [](auto& one) { return one.second.total(); });
  }
};

std::vector<Curve> Recorded(const char* name) {
  std::ifstream file(std::filesystem::path(FIXTURES) / "curves" / name);
  std::vector<Curve> curves;
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    Curve& curve = curves.emplace_back();
    words >> curve.name >> curve.leaking_part >> curve.steps_began;
    double time = 0;
    for (Bytes own = 0, helpers = 0, shared = 0; words >> time >> own >> helpers >> shared;)
      curve.samples.push_back({time, {own * kMiB, helpers * kMiB, 0, shared * kMiB}});
  }
  return curves;
}

struct Flagged {
  double time;
  Leak leak;
};

std::optional<Flagged> Replay(const Curve& curve, Bytes limit) {
  History history;
  for (const auto& [time, usage] : curve.samples) {
    Startup startup{.uses_torch = true};
    if (time >= curve.steps_began)
      startup.first_backward_at = Instant(FromSeconds(curve.steps_began));
    history.Follow(startup);
    history.Add(Instant(FromSeconds(time)), usage);
    if (const auto leak = history.FindLeak(limit)) return Flagged{time, *leak};
  }
  return std::nullopt;
}

// The scores that docs/benchmarks.md states. A change may only improve them.
struct Scores {
  const char* file;
  int flagged;
  int well_timed;
  int wrong_part;
  std::map<int, int> false_alarms;  // By the job's peak, in percent of its limit.
};

class RecordedJobs : public testing::TestWithParam<Scores> {};
INSTANTIATE_TEST_SUITE_P(
    Forecast, RecordedJobs,
    testing::Values(Scores{"tuning.txt", 24, 13, 0, {{50, 0}, {67, 0}, {80, 0}, {90, 11}}},
                    Scores{"held-out.txt", 40, 19, 1, {{50, 0}, {67, 0}, {80, 0}, {90, 39}}}));

// The limit is the job's peak, so the time of that is the truth.
TEST_P(RecordedJobs, LeaksAreFlaggedBeforeTheLimitWithTheirPartAndTime) {
  int leaks = 0;
  int in_time = 0;
  int well_timed = 0;
  int wrong_part = 0;
  for (const Curve& curve : Recorded(GetParam().file)) {
    if (curve.leaking_part == "none") continue;
    ++leaks;
    const auto [peak_at, peak] = curve.Peak();
    const std::optional<Flagged> flagged = Replay(curve, peak.total());
    if (!flagged) continue;
    const Usage& growth = flagged->leak.trend.growth;
    const Bytes most = std::max({growth.own, growth.helpers, growth.shared});
    const char* part = most == growth.own ? "own" : most == growth.shared ? "shared" : "helpers";
    wrong_part += part == curve.leaking_part ? 0 : 1;
    in_time += flagged->time < peak_at ? 1 : 0;
    const double error = ToSeconds(flagged->leak.time_to_limit) / (peak_at - flagged->time) - 1;
    well_timed += std::abs(error) <= 0.25 ? 1 : 0;
  }
  std::cout << "of " << leaks << " leaks, " << in_time << " were flagged in time and " << well_timed
            << " well timed; " << wrong_part << " blamed another part\n";
  EXPECT_GE(leaks, 24);
  EXPECT_GE(in_time, GetParam().flagged);
  EXPECT_LE(wrong_part, GetParam().wrong_part);
  EXPECT_GE(well_timed, GetParam().well_timed);
}

TEST_P(RecordedJobs, HealthyJobsAreLeftAlone) {
  const std::vector<Curve> curves = Recorded(GetParam().file);
  for (const auto& [percent_of_limit, most_alarms] : GetParam().false_alarms) {
    int runs = 0;
    int alarms = 0;
    for (const Curve& curve : curves) {
      if (curve.leaking_part != "none") continue;
      ++runs;
      alarms += Replay(curve, curve.Peak().second.total() * 100 / percent_of_limit) ? 1 : 0;
    }
    std::cout << alarms << " false alarms in " << runs << " runs that peak at " << percent_of_limit
              << "% of the limit\n";
    EXPECT_GE(runs, 24);
    EXPECT_LE(alarms, most_alarms);
  }
}

TEST(Forecast, AMonthFitsInBoundedSpaceAndALateLeakIsStillSeen) {
  History history;
  Instant now;
  for (; now < Instant() + 30 * 24h; now += 5s) history.Add(now, {.own = kGiB});
  EXPECT_LE(history.size(), History::kMostSpans);
  EXPECT_FALSE(history.FindLeak(4 * kGiB));
  for (Bytes leaked = 0; leaked < 2600 * kMiB; leaked += kMiB, now += 1s) {
    history.Add(now, {.own = kGiB, .copied = leaked});
  }
  const std::optional<Leak> leak = history.FindLeak(4 * kGiB);
  ASSERT_TRUE(leak);
  EXPECT_NEAR(leak->trend.bytes_per_second, kMiB, 0.2 * kMiB);
  EXPECT_EQ(leak->trend.growth.copied, leak->trend.growth.total());
}

TEST(Forecast, WhatStartUpTookDidNotComeAtOneGo) {
  const Instant began = Instant() + 20s;
  History history;
  history.Add(began - 10s, {.own = kGiB});
  history.Follow({.uses_torch = true, .first_batch_at = began});
  history.Add(began + 1s, {.own = kGiB});
  EXPECT_EQ(history.OnsetOfUse(), Onset::kStartUp);
  history.Add(began + 5s, {.own = kGiB});
  EXPECT_EQ(history.OnsetOfUse(), Onset::kEarlier);
  history.Add(began + 6s, {.own = 2 * kGiB});
  EXPECT_EQ(history.OnsetOfUse(), Onset::kLastSeconds);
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
