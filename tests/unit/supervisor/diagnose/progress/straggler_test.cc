#include "supervisor/diagnose/progress/straggler.h"

#include <gmock/gmock.h>

#include <functional>
#include <random>

namespace rankrun {
namespace {

// Eight ranks a host. Their waits are counted by 160 glances a slice, as the agent counts them.
std::vector<PaceSample> Job(int ranks, int slices, const std::function<double(int, int)>& wait_of,
                            unsigned seed = 1) {
  std::mt19937 random(seed);
  std::vector<PaceSample> samples;
  for (int rank = 0; rank < ranks; ++rank) {
    PaceSample& sample =
        samples.emplace_back(PaceSample{{.rank = rank, .host = std::to_string(rank / 8)}});
    for (int slice = 0; slice < slices; ++slice) {
      const int glances = std::binomial_distribution(160, wait_of(rank, slice))(random);
      sample.slices.push_back({.lasted = 10s, .waited = 62500us * glances, .collectives = 100});
    }
  }
  return samples;
}

TEST(Straggler, ARankThatIsAFifthSlowerIsFoundWithinAMinute) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    const auto found = FindStragglers(Job(
        8, 5, [](int rank, int) { return rank == 3 ? 0.05 : 0.217; }, seed));
    ASSERT_EQ(found.size(), 1U) << seed;
    EXPECT_EQ(found[0].id.rank, 3);
    EXPECT_NEAR(found[0].cost, 0.167, 0.06);
  }
}

TEST(Straggler, AGpuIsSlowByItsTimingsOrElseByAThrottleThatItAloneHas) {
  using Timings = std::vector<double>;
  const Timings usual = {0.4, 0.4, 0.4};
  const struct {
    const char* name;
    Timings timings;
    GpuClock clock;
    int64_t usual_reasons;
    double busy;
    std::optional<double> cost;
  } kCases[] = {{"short collectives", {0.07, 0.07, 0.07}, {3, 1410}, 0, 0.98, 0.33},
                {"a little shorter", {0.3, 0.3, 0.3}, {3, 1410}, 0, 0.98, {}},
                {"not steadily", {0, 0.4, 0}, {3, 1410}, 0, 0.98, {}},
                {"too few timings", {0, 0}, {3, 1410}, 0, 0.98, {}},
                {"hot", {}, {3, 846, 0x40}, 0, 0.98, 0.39},
                {"hot, at no cost", usual, {3, 846, 0x40}, 0, 0.98, {}},
                {"all at their power limit", {}, {3, 846, 0x4}, 0x4, 0.98, {}},
                {"hot, and mostly idle", {}, {3, 846, 0x40}, 0, 0.2, {}}};
  for (const auto& one : kCases) {
    std::vector<PaceSample> samples = Job(4, 3, [&](int, int) { return one.busy; });
    for (PaceSample& sample : samples) {
      const bool is_it = sample.id.rank == 3;
      sample.timings = is_it || one.timings.empty() ? one.timings : usual;
      sample.clock = is_it ? one.clock : GpuClock{0, 1410, one.usual_reasons};
    }
    const std::vector<Straggler> found = FindStragglers(samples);
    ASSERT_EQ(found.size(), one.cost ? 1U : 0U) << one.name;
    for (const Straggler& slow : found) {
      EXPECT_EQ(std::pair(slow.id.rank, slow.reason), std::pair(3, Straggler::Reason::kGpu));
      EXPECT_NEAR(slow.cost, one.cost.value_or(0), 0.02) << one.name;
    }
  }
}

TEST(Straggler, NoRankIsNamedWhileTheWorkersOfAllAreTooSlow) {
  const auto named = [](Duration usual_loading, bool has_workers) {
    auto samples = Job(2, 3, [](int rank, int) { return rank == 0 ? 0.02 : 0.6; });
    for (PaceSample& sample : samples) {
      sample.has_loader_workers = has_workers;
      for (TimeSpent& slice : sample.slices)
        slice.loading = sample.id.rank == 0 ? 9s : usual_loading;
    }
    return FindStragglers(samples).size();
  };
  EXPECT_EQ(named(3s, true), 0U);
  EXPECT_EQ(named(100ms, true), 1U);
  EXPECT_EQ(named(3s, false), 1U);
}

TEST(Straggler, ALateHostIsNoSlowGpu) {
  std::vector<PaceSample> samples = Job(4, 3, [](int rank, int) { return rank == 3 ? 0.7 : 0.98; });
  for (PaceSample& sample : samples) sample.timings.assign(3, sample.id.rank == 3 ? 0 : 0.3);
  EXPECT_NE(FindStragglers(samples).at(0).reason, Straggler::Reason::kGpu);
}

TEST(Straggler, NeedsHalfAMinute) {
  EXPECT_TRUE(FindStragglers(Job(2, 2, [](int rank, int) { return 0.5 * rank; })).empty());
}

TEST(Straggler, AWholeHostIsOne) {
  const auto found =
      FindStragglers(Job(24, 3, [](int rank, int) { return rank / 8 == 1 ? 0 : 0.3; }));
  ASSERT_EQ(found.size(), 1U);
  EXPECT_TRUE(found[0].is_whole_host && found[0].id.host == "1");
}

TEST(Straggler, RanksThatTakeTurnsAreNone) {
  EXPECT_TRUE(FindStragglers(Job(3, 6, [](int rank, int slice) {
                return slice / 2 == rank ? 0 : 0.6;
              })).empty());
}

TEST(Straggler, NoiseAmong8192RanksIsNone) {
  for (unsigned seed = 0; seed < 10; ++seed)
    EXPECT_TRUE(FindStragglers(Job(
                                   8192, 6, [](int, int) { return 0.5; }, seed))
                    .empty());
}

TEST(Straggler, ARankThatEvaluatesWhileNoCollectiveEndsIsNone) {
  std::vector<PaceSample> samples = Job(2, 6, [](int rank, int) { return 0.99 * rank; });
  for (PaceSample& sample : samples) sample.slices[1].collectives = 0;
  EXPECT_TRUE(FindStragglers(samples).empty());
}

}  // namespace
}  // namespace rankrun
