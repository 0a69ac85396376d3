#include "supervisor/policy/detectors/growth.h"

#include <gtest/gtest.h>

#include "supervisor/report/memory_diagnosis.h"

namespace rankrun {
namespace {

TEST(Growth, OnlyABoundThatComesBeforeTheLimitRulesOutALeak) {
  const auto levels_off = [](int64_t capacity, int workers) {
    const Holder holder{.count = 100, .capacity = capacity, .added = 10, .ram = 10 * kMiB};
    return LevelsOffWithin({.growers = {{holder, workers, kMiB}}}, 1min);
  };
  EXPECT_TRUE(levels_off(150, 0));
  EXPECT_FALSE(levels_off(150, 2));
  EXPECT_FALSE(levels_off(200, 0));
  EXPECT_FALSE(levels_off(0, 0));
}

std::map<std::string, std::string> LinesOf(const Event& event) {
  std::map<std::string, std::string> lines;
  for (const auto& [label, text] : std::get<event::Noticed>(event).cause.details)
    lines[label] = text;
  return lines;
}

TEST(Growth, AdviceFollowsTheCensusAndNotThePartThatHappensToRise) {
  MemorySnapshot snapshot{.trend = Trend{1min, kMiB, {.copied = kGiB}},
                          .has_renewable_loaders = true,
                          .has_budget = true};
  EXPECT_EQ(LinesOf(Describe(LeakFound{snapshot}))["try"],
            "add --renew-loaders-at 80% to finish as it is");
  EXPECT_FALSE(LinesOf(Describe(BudgetCrossed{Crossing::kWarning, snapshot})).contains("try"));
  snapshot.grows = {.growers = {{{.path = "seen", .type = "list", .ram = kGiB}}}};
  auto lines = LinesOf(Describe(LeakFound{snapshot}));
  EXPECT_TRUE(lines["trend"].ends_with("own heap"));
  EXPECT_TRUE(
      lines["try"].starts_with("bound seen, or empty it now and then; or add --recycle-at"));
}

}  // namespace
}  // namespace rankrun
