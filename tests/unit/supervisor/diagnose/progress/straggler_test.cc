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
