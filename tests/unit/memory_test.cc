#include <gmock/gmock.h>
#include <unistd.h>

#include "host/memory_pools.h"
#include "host/process_memory.h"
#include "launcher/values.h"
#include "supervisor/watch/sampler.h"
#include "tests/unit/job_driver.h"
#include "tests/unit/scratch.h"

namespace rankrun {
namespace {

const Cause kOverBudget{.kind = CauseKind::kRssBudget, .exit_code = 137, .local_rank = 1};

TEST(Budgets, ArePerRankSizesOrShares) {
  const PerRank<Amount> budgets = *ParseBudgets("0:60G, 2:50%,40 gb");
  EXPECT_EQ(budgets[0].Of(0), 60 * kGiB);
  EXPECT_EQ(budgets[1].Of(0), 40 * kGiB);
  EXPECT_EQ(budgets[2].Of(8 * kGiB), 4 * kGiB);
  for (const char* text : {"40", "0", "1G,2G", "0:1G,0:2G", "x:1G", "101%", "1G,", "1,5G"}) {
    EXPECT_FALSE(ParseBudgets(text)) << text;
  }
}

TEST(Budgets, EachMarkIsPassedOnce) {
  BudgetGauge gauge(0.9);
  EXPECT_EQ(gauge.Pass(80, 100), std::nullopt);
  EXPECT_EQ(gauge.Pass(81, 100), Crossing::kWarning);
  EXPECT_EQ(gauge.NextMark(100), 90);
  EXPECT_EQ(gauge.Pass(101, 100), Crossing::kOver);
  EXPECT_EQ(gauge.Pass(95, 100), std::nullopt);
}

TEST(Budgets, TheCondemnedRankIsKilledAndTheOthersGetTheirGrace) {
  JobDriver run({});
  EXPECT_EQ(run.Send(event::Condemned{kOverBudget}), "kill>1 15>0");
  run.now += 1ms;
  run.Exits(0, {.code = 1});
  run.CleansUp();
  EXPECT_EQ(run.job.verdict().cause->kind, CauseKind::kRssBudget);
}

TEST(Budgets, ABreachDuringAStopIsKilledButIsNotTheCause) {
  JobDriver run({});
  run.Exits(0, {.code = 3});
  EXPECT_EQ(run.Send(event::Condemned{kOverBudget}), "kill>1");
  run.CleansUp();
  EXPECT_EQ(run.job.verdict().exit_code, 3);
}

TEST(Recycling, WaitsForEveryRankAndSpendsNoRestart) {
  JobDriver run({.checkpoint_timeout = 60s});
  run.now += 1h;
  EXPECT_EQ(run.Send(event::RecycleRequested{kOverBudget}), "10>0 10>1");
  EXPECT_EQ(run.Exits(0, {.code = 9}), "");
  EXPECT_EQ(run.After(60s), "15>0 15>1");
  EXPECT_EQ(run.CleansUp(), "start");
  EXPECT_EQ(run.job.plan().ledger.restarts, 0);
}

TEST(Recycling, GivesUpOnAJobThatIsBackAtOnce) {
  const auto attempts = [](Duration lasts, bool steep) {
    JobDriver run({});
    do {
      run.now += lasts;
      run.Send(event::RecycleRequested{kOverBudget, steep});
    } while (run.CleansUp() == "start" && run.job.plan().ledger.attempts < 50);
    return run.job.plan().ledger.attempts;
  };
  EXPECT_EQ(attempts(10s, true), kMostFutileRecycles + 1);
  EXPECT_EQ(attempts(10s, false), kMostEarlyRecycles + 1);
  EXPECT_EQ(attempts(1h, true), 50);
}

TEST(Smaps, OnlyAnonymousAndNamelessPagesCount) {
  const auto entry = [](const char* head, int rss, int pss, int anonymous) {
    return fmt::format(
        "0-1 {}\nRss: {} kB\nPss: {} kB\nPss_Dirty: 1 kB\nAnonymous: {} kB\nVmFlags: rd\n", head,
        rss, pss, anonymous);
  };
  const ProportionalMemory memory =
      ParseSmaps(entry("rw-p 0 00:00 0 [heap]", 100, 50, 100) +
                 entry("rw-p 0 fd:00 7 /data/set", 400, 400, 100) +
                 entry("rw-s 0 00:1a 8 /dev/shm/staged", 900, 900, 0) +
                 entry("rw-s 0 00:1a 9 /dev/shm/torch_1 (deleted)", 60, 30, 0));
  EXPECT_EQ(memory.anonymous, 150 * kKiB);
  ASSERT_EQ(memory.nameless.size(), 1U);
  EXPECT_EQ(memory.nameless.begin()->second.share, 30 * kKiB);
}

TEST(Pools, AContainersV1LimitIsFoundAndItsCacheIsNotUse) {
  const Scratch root;
  root.Write("proc/meminfo", "MemTotal: 1000000 kB\nMemAvailable: 900000 kB\n");
  root.Write("proc/self/cgroup", "4:cpu,memory:/docker/a/job\n0::/\n");
  root.Write("proc/self/mountinfo",
             "1 0 0:1 / /v2 rw - cgroup2 c rw\n2 0 0:2 /docker/a /m rw - cgroup c rw,cpu,memory\n");
  root.Write("m/job/memory.limit_in_bytes", "9223372036854771712\n");
  root.Write("m/job/memory.oom_control", "oom_kill_disable 0\noom_kill 4\n");
  root.Write("m/memory.limit_in_bytes", "5000\n");
  root.Write("m/memory.stat",
             "total_cache 4000\ntotal_rss_huge 1\ntotal_rss 700\ntotal_shmem 300\n");
  const MemoryPools pools(root.path());
  EXPECT_EQ(pools.ReadAll().size(), 2U);
  EXPECT_EQ(pools.Smallest().available, 4000);
  EXPECT_EQ(pools.OomKills(), 4);
}

TEST(Sampler, SamplesRanksThatStartedBeforeItsThread) {
  EventLoop loop;
  Timer give_up(loop, [&] { loop.Stop(); });
  give_up.SetAfter(1min);
  size_t sampled = 0;
  const Scratch state;
  Console console;
  const JobSpec spec{.environment = {{"RANKRUN_STATE_DIR", state.path()}}};
  const Janitor janitor(loop, spec, CurrentScope(), console);
  Sampler sampler(
      loop, spec, janitor, MemoryPools(), [](const Event&) {},
      [&](const auto& samples) {
        sampled = samples.size();
        loop.Stop();
      });
  sampler.BeginAttempt(false);
  sampler.Follow(0, ReadProcess(getpid())->id, getpid());
  ASSERT_TRUE(sampler.Start());
  loop.Run();
  EXPECT_EQ(sampled, 1U);
}

TEST(Smaps, WithoutTheRollupCopiesThatAForkSharesAreDividedAndFreedPagesKnown) {
  const ProportionalMemory memory = ParseSmaps(
      "0-1 rw-p 0 fd:00 7 /data\nRss: 275 kB\nPss: 195 kB\nAnonymous: 100 kB\nVmFlags: rd\n"
      "0-1 rw-p 0 00:00 0\nRss: 80 kB\nPss: 40 kB\nAnonymous: 80 kB\nLazyFree: 20 kB\nVmFlags: "
      "rd\n",
      5);
  EXPECT_EQ(memory.anonymous, (20 + 40) * kKiB);
  EXPECT_EQ(memory.lazily_freed, 10 * kKiB);
}

}  // namespace
}  // namespace rankrun
