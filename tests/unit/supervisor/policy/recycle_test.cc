#include <gmock/gmock.h>

#include "tests/support/job_driver.h"

namespace rankrun {
namespace {

using enum event::Trouble::Remedy;

TEST(Budgets, TheRankOverItsBudgetIsKilledAndTheOthersGetTheirGrace) {
  JobDriver run({});
  EXPECT_EQ(run.Send(OverBudget(kKillRank, 1)), "kill>1 15>0");
  run.now += 1ms;
  run.Exits(0, {.code = 1});
  run.CleansUp();
  EXPECT_EQ(run.job.verdict().cause->kind, CauseKind::kRssBudget);
}

TEST(Budgets, ABreachDuringAStopIsKilledButIsNotTheCause) {
  JobDriver run({});
  run.Exits(0, {.code = 3});
  EXPECT_EQ(run.Send(OverBudget(kKillRank, 1)), "kill>1");
  run.CleansUp();
  EXPECT_EQ(run.job.verdict().exit_code, 3);
}

TEST(Recycling, WaitsForEveryRankAndSpendsNoRestart) {
  JobDriver run({.checkpoint_timeout = 60s});
  run.now += 1h;
  EXPECT_EQ(run.Send(OverBudget(kRecycle, 1)), "10>0 10>1");
  EXPECT_EQ(run.Exits(0, {.code = 9}), "");
  EXPECT_EQ(run.After(60s), "15>0 15>1");
  EXPECT_EQ(run.CleansUp(), "start");
  EXPECT_EQ(run.job.plan().counters.restarts, 0);
}

TEST(Recycling, GivesUpOnAJobThatIsBackAtOnce) {
  const auto attempts = [](Duration lasts, bool steep) {
    JobDriver run({});
    do {
      run.now += lasts;
      run.Send(OverBudget(kRecycle, 1, steep));
    } while (run.CleansUp() == "start" && run.job.plan().counters.attempts < 50);
    return run.job.plan().counters.attempts;
  };
  EXPECT_EQ(attempts(10s, true), kMostFutileRecycles + 1);
  EXPECT_EQ(attempts(10s, false), kMostEarlyRecycles + 1);
  EXPECT_EQ(attempts(1h, true), 50);
}

}  // namespace
}  // namespace rankrun
