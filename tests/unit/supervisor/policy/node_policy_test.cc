#include <gmock/gmock.h>

#include <csignal>

#include "tests/support/job_driver.h"
#include "tests/support/property.h"

namespace rankrun {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

const FailureFacts kLostPeer{"RuntimeError: [gloo/pair.cc:534] Connection closed by peer"};

TEST(Policy, AFailureStopsEveryTreeAndThenKills) {
  JobDriver run({.shutdown_timeout = 7s});
  EXPECT_EQ(run.Exits(1, {.code = 3}), "15>0 15>1");
  run.Send(event::TreeEmptied{1});
  EXPECT_EQ(run.After(6s), "");
  EXPECT_EQ(run.After(1s), "kill>0");
  run.Exits(0, {.signal = SIGKILL});
  EXPECT_EQ(run.CleansUp(), "exit");
  EXPECT_EQ(run.job.verdict().exit_code, 3);
}

TEST(Policy, OnlyASecondInterruptForces) {
  JobDriver run({}, 1);
  EXPECT_EQ(run.Send(event::StopRequested{SIGTERM}), "15>0");
  EXPECT_EQ(run.Send(event::StopRequested{SIGTERM}), "");
  EXPECT_EQ(run.Send(event::StopRequested{SIGINT}), "2>0");
  EXPECT_EQ(run.Send(event::StopRequested{SIGINT}), "kill>0");
  run.Exits(0, {});
  run.CleansUp();
  EXPECT_EQ(run.job.verdict().exit_code, 143);
}

TEST(Policy, WithStopScopeRankHelpersFollowTheirRank) {
  JobDriver run({.stop_scope = StopScope::kRank});
  EXPECT_EQ(run.Exits(1, {.code = 1}), "15>0L 15>1");
  EXPECT_EQ(run.Exits(0, {}), "15>0");
}

TEST(Policy, LeftoversLingerFromTheLastExit) {
  JobDriver run({.linger = 5s});
  run.Exits(0, {});
  EXPECT_EQ(run.After(1h), "");
  run.Exits(1, {});
  run.Send(event::TreeEmptied{1});
  EXPECT_EQ(run.After(4s), "");
  EXPECT_EQ(run.After(1s), "15>0");
  run.CleansUp();
  EXPECT_EQ(run.job.verdict().exit_code, 0);
}

TEST(Policy, APauseCountsAgainstNoGrace) {
  JobDriver run({.shutdown_timeout = 3s}, 1);
  run.Send(event::StopRequested{SIGTERM});
  run.now += 1h;
  run.Send(event::Resumed{1h});
  EXPECT_EQ(run.After(2s), "");
  EXPECT_EQ(run.After(1s), "kill>0");
}

TEST(Policy, AVictimThatExitsFirstIsNotTheCause) {
  JobDriver run({});
  EXPECT_EQ(run.Exits(0, {.code = 1}, kLostPeer), "");
  run.now += 500ms;
  run.Exits(1, {.code = 9});
  run.CleansUp();
  EXPECT_EQ(run.job.verdict().exit_code, 9);
}

TEST(Policy, TheRankThatRaisedFirstIsTheCauseEvenIfWeEndIt) {
  JobDriver run({});
  const Instant raised_at = run.now;
  run.now += 1s;
  run.Exits(0, {.code = 5});
  run.now += 1ms;
  run.Exits(1, {.signal = SIGTERM},
            {.traceback = "ValueError", .raised_at = raised_at, .was_doomed = true});
  run.CleansUp();
  EXPECT_EQ(run.job.verdict().cause->rank->rank, 1);
  EXPECT_EQ(run.job.verdict().exit_code, 1);
}

TEST(Policy, QuickFailuresBackOffAndALongAttemptResetsThat) {
  JobDriver run({.max_restarts = 99}, 1);
  std::vector<Duration> delays;
  for (const Duration lasts : {1s, 1s, 1s, 1s, 60s, 1s}) {
    run.now += lasts;
    run.Exits(0, {.code = 1});
    run.CleansUp();
    delays.push_back(run.coordinator.deadline().value_or(run.now) - run.now);
    run.After(delays.back());
  }
  EXPECT_THAT(delays, testing::ElementsAre(0s, 250ms, 500ms, 1s, 0s, 0s));
}

TEST(Policy, NothingRestartsOntoAProcessThatWillNotDie) {
  JobDriver run({.max_restarts = 1, .shutdown_timeout = 0s}, 1);
  run.Exits(0, {.code = 4});
  EXPECT_EQ(run.After(0s), "kill>0");
  EXPECT_EQ(run.After(30s), "clean");
  EXPECT_EQ(run.Send(event::CleanupFinished{"stuck"}), "exit");
  EXPECT_EQ(run.job.verdict().exit_code, 4);
}

TEST(Policy, ALateSignalDoesNotHideAFinalFailure) {
  for (const int max_restarts : {0, 1}) {
    JobDriver run({.max_restarts = max_restarts});
    run.Exits(0, {.code = 4});
    run.now += 5s;
    run.Send(event::StopRequested{SIGTERM});
    EXPECT_EQ(run.CleansUp(), "exit");
    EXPECT_EQ(run.job.verdict().exit_code, max_restarts == 0 ? 4 : 143);
  }
}

// Ranks exit, trees empty, signals come and time passes, in any order that can really happen.
TEST(Policy, AnyOrderOfEventsEndsAndSignalsNobodyTwice) {
  ExpectProperty(2000, [] {
    const int ranks = Pick(1, 4);
    const Rules rules{.max_restarts = Pick(0, 3), .stop_scope = static_cast<StopScope>(Pick(0, 2))};
    JobDriver run(rules, ranks);
    std::vector<int> stage(ranks);  // 0 runs, 1 has exited, 2 is empty
    std::set<std::string> sent;
    bool told_to_stop = false;
    bool any_failed = false;
    for (std::string last; !last.ends_with("exit");) {
      const int rank = Pick(0, ranks);
      const int choice = Pick(0, 12);
      if (last.ends_with("clean")) {
        last = run.Send(event::CleanupFinished{});
      } else if (choice == 0) {
        told_to_stop = true;
        last = run.Send(event::StopRequested{Pick(0, 2) == 0 ? SIGINT : SIGTERM});
      } else if (choice < 4 || stage[rank] == 2) {
        last = run.After(std::chrono::seconds(Pick(1, 20)));
      } else if (stage[rank]++ == 0) {
        any_failed |= choice < 8;
        last =
            run.Exits(rank, {.code = choice < 8 ? 1 : 0}, choice == 4 ? kLostPeer : FailureFacts());
      } else {
        last = run.Send(event::TreeEmptied{rank});
      }
      for (const std::string_view word : Words(last)) RC_ASSERT(sent.emplace(word).second);
      if (last.ends_with("start")) {
        RC_ASSERT(!told_to_stop);
        stage.assign(ranks, 0);
        sent.clear();
        any_failed = false;
      }
    }
    RC_ASSERT(run.job.plan().counters.attempts <= rules.max_restarts + 1);
    RC_ASSERT((run.job.verdict().exit_code == 0) == (!told_to_stop && !any_failed));
  });
}

TEST(Recycle, ARankThatTheOomKillerTakesWhileItSavesHasFailed) {
  JobDriver driver({});
  driver.Send(OverBudget(event::Trouble::Remedy::kRecycle, 0));
  driver.Exits(0, {});
  driver.Exits(1, {.signal = SIGKILL}, {.oom_kill = OomKill()});
  EXPECT_EQ(driver.CleansUp(), "exit");
  EXPECT_EQ(driver.job.verdict().cause->kind, CauseKind::kOom);
  EXPECT_EQ(driver.job.verdict().cause->rank->rank, 1);
}

TEST(Policy, TheRankThatExitedZeroIsTheCauseOnlyOfALostConnectionThatFollowed) {
  const struct {
    const char* error;
    Duration left_after_failure;
    int wanted;
  } kCases[] = {{"RuntimeError: Connection closed by peer", -1min, 1},
                {"RuntimeError: Connection closed by peer", 100ms, 1},
                {"RuntimeError: Connection closed by peer", 3s, 0},
                {"torch.distributed.DistNetworkError: Broken pipe", -1min, 0},
                {"KeyError: 'loss'", -1min, 0}};
  for (const auto& [error, left_after_failure, wanted] : kCases) {
    JobDriver run({});
    const Instant raised_at = run.now += 1h;
    run.now += 4s;
    run.Exits(1, {}, {.finished = {{IdOf(1), raised_at + left_after_failure}}});
    run.Exits(0, {.code = 3}, {.traceback = error, .raised_at = raised_at});
    run.CleansUp();
    EXPECT_EQ(run.job.verdict().cause.value().rank.value().rank, wanted) << error;
    EXPECT_EQ(run.job.verdict().exit_code, 3);
  }
}

TEST(Policy, HelpersLingerForAsLongAsTheyAreAtWork) {
  JobDriver run({}, 1);
  run.Exits(0, {});
  for (int round = 0; round < 100; ++round) {
    run.Send(event::HelpersAtWork{{"cp"}});
    EXPECT_EQ(run.After(5s), "");
  }
  EXPECT_EQ(run.After(5s), "15>0");
}

}  // namespace
}  // namespace rankrun
