#include "supervisor/diagnose/memory/node_guard.h"

#include <gmock/gmock.h>

#include "tests/support/samples.h"

namespace rankrun {
namespace {

using testing::ElementsAre;

const PoolSample kFullMachine{"the machine", true, 10000 * kMiB, 100 * kMiB, 9000 * kMiB};

std::vector<Bytes> NoOutsiders() { return {}; }

TEST(NodeGuard, TheLargestRankGoesOnlyIfTheJobIsTheMainUser) {
  const struct {
    std::vector<Bytes> ranks, outsiders;
    std::optional<int> victim;
  } kCases[] = {
      {{2000, 6000}, {1000}, 1},
      {{500, 500}, {8000}, std::nullopt},
      {{2000, 1000}, {2000, 2000, 2000}, 0},
      {{2000, 1000}, {4000, 2000}, std::nullopt},
      {{2000, 1000}, {}, std::nullopt}};  // the rest may be one user's, in another container
  for (const auto& one : kCases) {
    RankMemories ranks = RanksOf(one.ranks);
    const auto outsiders = [&] {
      std::vector<Bytes> sizes = one.outsiders;
      for (Bytes& size : sizes) size *= kMiB;
      return sizes;
    };
    const auto victim =
        NodeGuard({}, kStart).Judge(kFullMachine, ranks, outsiders, kStart + 2s).value().victim;
    EXPECT_EQ(victim ? std::optional(victim->of.rank) : std::nullopt, one.victim);
  }
}

TEST(NodeGuard, ASecondVictimWaitsUntilTheFirstHasGone) {
  NodeGuard guard({}, kStart);
  RankMemories ranks = RanksOf({4500, 4600});
  EXPECT_EQ(guard.Judge(kFullMachine, ranks, NoOutsiders, kStart)->victim->of.rank, 1);
  EXPECT_FALSE(guard.Judge(kFullMachine, ranks, NoOutsiders, kStart + 1s));
  ranks[1].latest = {};
  EXPECT_EQ(guard.Judge(kFullMachine, ranks, NoOutsiders, kStart + 2s)->victim->of.rank, 0);
}

TEST(NodeGuard, OthersAreBlamedOnceAndOnlyAfterAReading) {
  NodeGuard guard({}, kStart);
  RankMemories ranks = RanksOf({100});
  EXPECT_THAT(guard.RanksToRead(kFullMachine, ranks, kStart), ElementsAre(0));
  EXPECT_FALSE(guard.Judge(kFullMachine, ranks, NoOutsiders, kStart));
  EXPECT_TRUE(guard.Judge(kFullMachine, ranks, NoOutsiders, kStart + 2s));
  EXPECT_FALSE(guard.Judge(kFullMachine, ranks, NoOutsiders, kStart + 4s));
}

TEST(NodeGuard, AFloorOfZeroTurnsItOff) {
  RankMemories ranks = RanksOf({9000});
  EXPECT_FALSE(NodeGuard(Amount(), kStart).Judge(kFullMachine, ranks, NoOutsiders, kStart + 2s));
}

}  // namespace
}  // namespace rankrun
