#include <gtest/gtest.h>

#include "supervisor/diagnose/progress/learnt_timeout.h"

namespace rankrun {
namespace {

TEST(LearntTimeout, ItGrowsWithThePausesTheStakesAndItsOwnMistakes) {
  LearntTimeout learnt;
  NodeSnapshot node;
  node.plan = {.max_restarts = 5, .is_unattended = true};
  const Instant now = Instant() + 10h;
  node.saves.age = 10s;
  learnt.Observe(1s, false);
  EXPECT_EQ(learnt.For(node, now), 30min);
  learnt.Observe(0s, true);
  EXPECT_EQ(learnt.For(node, now), 2min);
  node.saves.age = 11min;
  learnt.Observe(1min, true);
  EXPECT_EQ(learnt.For(node, now), 10min);
  node.saves.age.reset();
  EXPECT_EQ(learnt.For(node, now), 30min);
  node.saves.age = 10s;
  learnt.BeginAttempt();  // a hang is no pause
  learnt.Observe(0s, false);
  node.plan.counters.hangs = 1;
  EXPECT_EQ(learnt.For(node, now), 4min);
  learnt.Observe(3min, true);
  learnt.Observe(0s, true);
  EXPECT_EQ(learnt.For(node, now), 15min);
  node.plan.counters.restarts = 5;
  EXPECT_EQ(learnt.For(node, now), LearntTimeout::kNever);
  node.plan.saves.count = 1;
  EXPECT_EQ(learnt.For(node, now), 15min);
}

}  // namespace
}  // namespace rankrun
