#include "supervisor/diagnose/memory/leak.h"

#include <gmock/gmock.h>

#include "tests/support/samples.h"

namespace rankrun {
namespace {

TEST(LeakDetector, NamesTheGrowingRankWithTheLimitThatItWillMeet) {
  using Limit = LeakFound::Limit;
  const struct {
    Bytes budget, node, shm;
    bool is_shared, is_in_shm;
    std::vector<Limit> wanted;
  } kCases[] = {{1000, 99000, 99000, false, false, {Limit::kBudget}},
                {1100, 99000, 99000, false, false, {}},
                {0, 1100, 99000, false, false, {Limit::kPool}},
                {0, 99000, 900, true, true, {Limit::kShm}},
                {0, 99000, 64, true, false, {}},
                {0, 99000, 99000, false, false, {}}};
  for (const auto& [budget, node, shm, is_shared, is_in_shm, wanted] : kCases) {
    LeakDetector detector;
    detector.BeginAttempt(kStart);
    RankMemories ranks = RanksOf({100, 100});
    ranks[1].budget = budget * kMiB;
    std::vector<Limit> limits;
    for (int second = 0; second < 800; ++second) {
      const Bytes leaked = second * kMiB;
      ranks[1].latest.usage = {.own = 100 * kMiB + (is_shared ? 0 : leaked),
                               .shared = is_shared ? leaked : 0};
      for (auto& [number, rank] : ranks) {
        rank.latest.at = kStart + second * 1s;
        rank.Record();
      }
      const PoolSample pool{.available = (node - 200) * kMiB - leaked};
      for (const LeakFound& found : detector.Observe(
               ranks, ranks, pool, 0,
               PoolSample{.limit = shm * kMiB, .available = shm * kMiB - (is_in_shm ? leaked : 0)},
               ranks[1].latest.at)) {
        if (limits.empty() || limits.back() != found.limit) limits.push_back(found.limit);
        EXPECT_EQ(found.use.of.rank, 1);
        EXPECT_NEAR(found.leak.trend.bytes_per_second / kMiB, 1, 0.05);
      }
    }
    EXPECT_EQ(limits, wanted);
  }
}

}  // namespace
}  // namespace rankrun
