#include "supervisor/diagnose/memory/growth.h"

#include <gtest/gtest.h>

#include "supervisor/report/wording/wording.h"

namespace rankrun {
namespace {

TEST(Growth, OnlyABoundThatComesBeforeTheLimitRulesOutALeak) {
  const auto levels_off = [](int64_t capacity, int workers) {
    const Holder holder{.count = 100, .capacity = capacity, .added = 10, .ram = 10 * kMiB};
    return LevelsOff({.growers = {{holder, workers}}, .room = 60 * kMiB});
  };
  EXPECT_TRUE(levels_off(150, 0));
  EXPECT_FALSE(levels_off(150, 2));
  EXPECT_FALSE(levels_off(200, 0));
  EXPECT_FALSE(levels_off(0, 0));
}

TEST(Growth, WhatStartUpTookDoesNotHideTheCopyingThatFollows) {
  GrowthTracker tracker;
  const auto observe = [&](Duration at, Bytes own, Bytes copied, std::optional<Instant> steps) {
    return tracker.Observe({.at = Instant() + at,
                            .ram = {.own = own, .copied = copied},
                            .ram_room = kGiB - own - copied,
                            .steps_began_at = steps});
  };
  observe(0s, 100 * kMiB, 0, {});
  ASSERT_TRUE(observe(1s, 220 * kMiB, 0, {}));
  observe(5s, 530 * kMiB, 0, Instant() + 5s);
  ASSERT_FALSE(observe(8900ms, 530 * kMiB, 0, Instant() + 5s));
  const std::optional<int> census = observe(9s, 530 * kMiB, 200 * kMiB, Instant() + 5s);
  ASSERT_TRUE(census);
  tracker.Add(1, true, 4,
              {.number = *census, .holders = {{.path = "dataset.boxes", .objects = 380 * kMiB}}});
  ASSERT_TRUE(tracker.CauseOf(Resource::kRam));
  EXPECT_EQ(tracker.CauseOf(Resource::kRam)->kind, GrowthCause::Kind::kCopiedAfterFork);
  EXPECT_EQ(tracker.CauseOf(Resource::kRam)->bytes_per_second, 50 * kMiB);
}

std::map<std::string, std::string> LinesOf(const Fact& fact) {
  std::map<std::string, std::string> lines;
  for (const auto& [label, text] : AccountOf({.facts = {fact}}).details) lines[label] = text;
  return lines;
}

TEST(Growth, AdviceFollowsTheCensusAndNotThePartThatHappensToRise) {
  MemoryUse use{.trend = Trend{1min, kMiB, {.copied = kGiB}},
                .has_renewable_loaders = true,
                .has_budget = true};
  EXPECT_EQ(LinesOf(LeakFound{use})["try"], "add --renew-loaders-at 80% to finish as it is");
  EXPECT_FALSE(LinesOf(BudgetCrossed{Crossing::kWarning, use}).contains("try"));
  use.grows = {.growers = {{{.path = "seen", .type = "list", .ram = kGiB}}}};
  auto lines = LinesOf(LeakFound{use});
  EXPECT_TRUE(lines["trend"].ends_with("own heap"));
  EXPECT_TRUE(
      lines["try"].starts_with("bound seen, or empty it now and then; or add --recycle-at"));
}

}  // namespace
}  // namespace rankrun
