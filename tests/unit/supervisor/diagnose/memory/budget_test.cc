#include "supervisor/diagnose/memory/budget.h"

#include <gmock/gmock.h>

#include "tests/support/samples.h"

namespace rankrun {
namespace {

TEST(Budgets, EachMarkIsPassedOnce) {
  BudgetGauge gauge(0.9);
  EXPECT_EQ(gauge.Pass(80, 100), std::nullopt);
  EXPECT_EQ(gauge.Pass(81, 100), Crossing::kWarning);
  EXPECT_EQ(gauge.NextMark(100), 90);
  EXPECT_EQ(gauge.Pass(101, 100), Crossing::kOver);
  EXPECT_EQ(gauge.Pass(95, 100), std::nullopt);
}

struct BudgetedRank {
  BudgetDetector::Request Sees(const MemorySample& sample) {
    rank.latest = sample;
    return detector.OnSample(rank).request;
  }
  BudgetDetector::Decision Reads(Bytes mib, bool was_frozen, bool is_valid = true) {
    const MemoryReading reading{rank.latest, SampleOf(rank.latest.at - kStart, mib), is_valid,
                                was_frozen, 10ms};
    rank.Add(reading);
    return detector.OnReading(rank, reading);
  }

  BudgetDetector detector{1, 0, true};
  RankMemory rank{.budget = 1000 * kMiB, .read_at = kStart};
};

TEST(BudgetDetector, CountersOnlyAskForReadings) {
  const struct {
    Bytes confirmed, upper_estimate;
    BudgetDetector::Request wanted;
  } kCases[] = {{500, 500, BudgetDetector::Request::kNone},
                {810, 810, BudgetDetector::Request::kReading},
                {700, 900, BudgetDetector::Request::kReading},
                {1001, 1001, BudgetDetector::Request::kFrozenReading},
                {500, 1100, BudgetDetector::Request::kFrozenReading}};
  for (const auto& [confirmed, upper_estimate, wanted] : kCases)
    EXPECT_EQ(BudgetedRank().Sees(SampleOf(100ms, confirmed, upper_estimate)), wanted) << confirmed;
}

TEST(BudgetDetector, OnlyAValidReadingOfAFrozenTreeKills) {
  const struct {
    Bytes size;
    bool was_frozen, is_valid, kills;
  } kCases[] = {{1001, true, true, true},
                {1000, true, true, false},
                {2000, true, false, false},
                {2000, false, true, false}};
  for (const auto& [size, was_frozen, is_valid, kills] : kCases) {
    BudgetedRank job;
    job.Sees(SampleOf(1s, 2000));
    const BudgetDetector::Decision decision = job.Reads(size, was_frozen, is_valid);
    EXPECT_EQ(decision.crossed.has_value(), kills) << size;
    EXPECT_EQ(job.rank.is_being_killed, kills);
    EXPECT_EQ(decision.request, was_frozen ? BudgetDetector::Request::kNone
                                           : BudgetDetector::Request::kFrozenReading);
  }
}

TEST(BudgetDetector, AFalseAlarmMakesTheNextReadingWait) {
  BudgetedRank job;
  job.Sees(SampleOf(100ms, 500, 1100));
  job.Reads(500, true);
  EXPECT_EQ(job.Sees(SampleOf(130ms, 500, 1100)), BudgetDetector::Request::kNone);
  EXPECT_EQ(job.Sees(SampleOf(141ms, 500, 1100)), BudgetDetector::Request::kReading);
}

TEST(BudgetDetector, ABudgetThatOnlyWarnsFreezesNothing) {
  BudgetedRank job{{1, 0, false}};
  EXPECT_EQ(job.Sees(SampleOf(1s, 2000)), BudgetDetector::Request::kReading);
  EXPECT_FALSE(job.Reads(2000, false).crossed.value().is_enforced);
  EXPECT_FALSE(job.rank.is_being_killed);
}

TEST(BudgetDetector, ARankThatClimbsNearItsBudgetIsSampledMostOften) {
  BudgetedRank job;
  job.Sees(SampleOf(1s, 990));
  EXPECT_EQ(job.detector.NextInterval(job.rank, {}), 3ms);
  EXPECT_EQ(job.detector.NextInterval(job.rank, {}), kShortestInterval);
  job.rank.budget = 100 * kGiB;
  EXPECT_EQ(job.detector.NextInterval(job.rank, {}), kLongestInterval);
  EXPECT_EQ(job.detector.NextInterval(job.rank, kMiB), kShortestInterval);
}

}  // namespace
}  // namespace rankrun
