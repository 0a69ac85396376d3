#include <gmock/gmock.h>

#include "tests/support/node_driver.h"

namespace rankrun {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::IsEmpty;
using Lines = std::vector<std::string>;

const MemoryUse kUseOfRank1{.of = IdOf(1), .usage = {.own = 900 * kMiB}};

LeakFound LeakOf(Bytes per_second) {
  LeakFound found{kUseOfRank1, {{1min, static_cast<double>(per_second)}, 10s}};
  found.use.trend = found.leak.trend;
  return found;
}

void SampleGpu(NodeDriver& run, const GpuSample& gpu) {
  if (!run.node.gpus_at_start) run.node.gpus_at_start = {run.now, {{}}};
  run.node.gpus = {run.now += 500ms, {gpu}};
  run.Take(news::GpusSampled{});
}

GpuSample GpuWith(const std::vector<GpuUser>& users) {
  GpuSample gpu{.total = 8 * kGiB, .used = 0, .users = users};
  for (const GpuUser& user : users) *gpu.used += user.used.value_or(0);
  return gpu;
}

TEST(MemoryDiagnoser, EachCrossingHasItsConsequence) {
  using enum Crossing;
  const struct {
    Crossing crossing;
    bool is_enforced;
    const char* folder;
    const char* wanted;
  } kCases[] = {
      {kWarning, true, "", "rank 1 (node, pid 101) has reached 87% of its memory budget"},
      {kRecycle, true, "", "recycle: rank 1 (node, pid 101) reached 87%"},
      {kRecycle, true, "out", "recycle  it needs a save under out, and has seen none yet"},
      {kOver, true, "", "kill: rank 1 (node, pid 101) went over its memory budget"},
      {kOver, false, "", "action   none (--on-budget warn)"}};
  for (const auto& [crossing, is_enforced, folder, wanted] : kCases) {
    NodeDriver run({.memory = {.recycle_share = 0.85}, .checkpoint_folder = folder});
    run.node.rows[0].sample.caught_signals = ~uint64_t{0};
    run.Take(BudgetCrossed{crossing, kUseOfRank1, kGiB, is_enforced});
    ASSERT_EQ(run.found.size(), 1U);
    EXPECT_THAT(run.found[0].text, HasSubstr(wanted));
  }
}

TEST(MemoryDiagnoser, WhileAnAttemptEndsARankIsStillKilledButNoNoticeIsGiven) {
  NodeDriver run({});
  run.node.attempt.is_steady = false;
  run.Take(LeakOf(kMiB));
  run.Take(BudgetCrossed{Crossing::kOver, kUseOfRank1, kMiB});
  EXPECT_THAT(run.Headlines(), ElementsAre(HasSubstr("kill: ")));
}

TEST(MemoryDiagnoser, ALeakIsForecastAgainOnlyIfItHasBecomeMuchFaster) {
  NodeDriver run({});
  for (const auto& [mib, told] : {std::pair(10, 1U), {10, 1}, {19, 1}, {20, 2}}) {
    run.Take(LeakOf(mib * kMiB));
    EXPECT_EQ(run.found.size(), told) << mib;
  }
}

// Rank 1 takes 10 MiB a second, and its agent finds all of that in one container.
void GrowInCache(NodeDriver& run, Duration time, int64_t capacity) {
  std::map<int, Duration> asked_at;
  run.Run(time, [&](Duration age) {
    Rank& rank = run.node.rows[1];
    rank.sample.memory.usage.own = 100 * kMiB + age / 100ms * kMiB;
    rank.ram.room = 2 * kGiB - rank.sample.memory.usage.own;
    rank.startup.first_batch_at = kStart;
    const std::vector<request::TakeCensus> asked = run.RequestsOf<request::TakeCensus>();
    if (asked.empty()) return;
    const int number = asked.back().number;
    asked_at.try_emplace(number, age);
    if (!asked_at.contains(number - 1)) return;
    const int64_t added = (asked_at[number] - asked_at[number - 1]) / 100ms;
    run.python(1).census = {number,
                            true,
                            {{.path = "cache",
                              .type = "dict",
                              .count = age / 100ms,
                              .capacity = capacity,
                              .added = added,
                              .since = number - 1,
                              .ram = added * kMiB}}};
  });
}

TEST(MemoryDiagnoser, ACacheWhoseBoundFitsIsNoLeakAndHidesNoLaterOne) {
  NodeDriver run({});
  GrowInCache(run, 1min, 900);
  run.Take(LeakOf(10 * kMiB));
  EXPECT_THAT(run.found, IsEmpty());
  GrowInCache(run, 1min, 0);
  run.Take(LeakOf(10 * kMiB));
  ASSERT_EQ(run.found.size(), 1U);
  EXPECT_THAT(run.found[0].text, HasSubstr("grows    cache, a dict"));
}

TEST(MemoryDiagnoser, ARecycleFollowsTheLastSaveThatFits) {
  const std::pair<Bytes, Lines> kCases[] = {
      {0, {}},
      {2 * kMiB,
       {"360 s: recycle: rank 0 (node, pid 100) would pass --recycle-at before the next save, and "
        "is recycled"}}};
  for (const auto& [per_second, wanted] : kCases) {
    NodeDriver run({.memory = {.recycle_share = 0.9}, .checkpoint_folder = "out"}, 1);
    run.Run(10min, [&, rate = per_second](Duration age) {
      run.node.rows[0].ram = {
          100 * kMiB + age / 1s * rate, 1000 * kMiB, {}, static_cast<double>(rate)};
      run.node.plan.saves.count = static_cast<int>(age / 1min);
    });
    EXPECT_THAT(run.Headlines(), ElementsAreArray(wanted));
  }
}

TEST(MemoryDiagnoser, AMissingHandlerIsToldOnceTheJobTrains) {
  for (const bool catches : {false, true}) {
    NodeDriver run({.memory = {.recycle_share = 0.9}});
    run.node.rows[0].startup.uses_torch = true;
    run.Run(1min);
    run.node.rows[0].startup.first_backward_at = run.now;
    run.node.rows[1].sample.caught_signals = catches ? 1 << (SIGUSR1 - 1) : 0;
    run.Run(1min);
    ASSERT_EQ(run.found.size(), catches ? 0U : 1U);
    for (const std::string& line : run.Headlines())
      EXPECT_THAT(line, HasSubstr("60 s: no rank handles SIGUSR1"));
  }
}

TEST(MemoryDiagnoser, WorkersAreAskedToRenewOneAtATime) {
  NodeDriver run({.memory = {.renew_share = 0.8}});
  for (const int number : {7, 8})
    run.node.pythons[number] = {
        .number = number, .slot = 1, .parent = 2, .loader_index = 0, .is_renewable = true};
  run.Take(RenewalDue{kUseOfRank1, kGiB, 1});
  EXPECT_EQ(run.RequestsOf<request::RenewWorker>().size(), 1U);
  run.Take(RenewalAnswer{7, 2, 1, true, 100 * kMiB});
  EXPECT_EQ(run.RequestsOf<request::RenewWorker>().back().python, 8);
  EXPECT_EQ(run.diagnosers.memory.renewals().RenewalsOf(1), 1);
  EXPECT_THAT(run.Headlines(), ElementsAre(HasSubstr("has reached 87% of its share")));
}

TEST(MemoryDiagnoser, ARenewalNamesWhatGrowsThoughItsNoticeCouldNot) {
  NodeDriver run({.memory = {.renew_share = 0.8}});
  run.Take(RenewalDue{kUseOfRank1, kGiB, 1});
  GrowInCache(run, 1min, 0);
  run.Take(RenewalAnswer{7, 2, 1, true, 100 * kMiB});
  EXPECT_THAT(run.found.at(0).text, testing::Not(HasSubstr("grows")));
  EXPECT_EQ(run.renewals.at(0).grows.value().growers.at(0).holder.path, "cache");
}

TEST(MemoryDiagnoser, AVramBudgetIsPassedOnlyByTheRanksOwnMemoryInTwoSamples) {
  const GpuUser under{7, 100 * kMiB, IdOf(0)};
  const GpuUser over{7, 2 * kGiB, IdOf(0)};
  const GpuUser stranger{8, 7 * kGiB};
  const struct {
    Amount budget;
    std::vector<std::vector<GpuUser>> samples;
    bool kills;
  } kCases[] = {{{kGiB}, {{under}, {over}, {under}, {over}}, false},
                {{kGiB}, {{under}, {over}, {over}}, true},
                {{kGiB}, {{under, stranger}, {under, stranger}}, false},
                {{.share = 0.2}, {{over}, {over}}, true},
                {{.share = 0.5}, {{over}, {over}}, false}};
  for (const auto& [budget, samples, kills] : kCases) {
    NodeDriver run({.memory = {.max_vram = {budget}}});
    for (const std::vector<GpuUser>& users : samples) SampleGpu(run, GpuWith(users));
    EXPECT_EQ(run.found.size(), kills ? 1U : 0U);
    EXPECT_EQ(run.node.attempt.is_undisturbed, !kills);
  }
}

TEST(MemoryDiagnoser, AVramBudgetIsForTheWholeCommandUnlessItIsPerRank) {
  const std::tuple<bool, Bytes, Lines> kCases[] = {
      {false, 600, {"1 s: kill: rank 0 (node, pid 100) went over its GPU memory budget"}},
      {true, 600, {}},
      {true, 1200, {"1 s: kill: rank 1 (node, pid 201) went over its GPU memory budget"}}};
  for (const auto& [per_rank, mib, wanted] : kCases) {
    NodeDriver run({.memory = {.max_vram = {{kGiB}}, .per_inner_rank = per_rank}}, 1);
    for (const int rank : {0, 1})
      run.node.rows.push_back({{rank, rank, 0, 1 + rank, 0, "node", 200 + rank}});
    for (int sample = 0; sample < 2; ++sample)
      SampleGpu(run, GpuWith({{200, 600 * kMiB, run.node.rows[1].id},
                              {201, mib * kMiB, run.node.rows[2].id}}));
    EXPECT_THAT(run.Headlines(), ElementsAreArray(wanted));
  }
}

TEST(MemoryDiagnoser, SaysOnceWhyAVramBudgetCannotBeHeld) {
  const GpuUser of_host{.used = kGiB, .is_alive = false};
  const std::tuple<GpuUser, std::optional<bool>, const char*> kCases[] = {
      {{.owner = IdOf(0)}, true, "no figures for single processes"},
      {of_host, true, "host's pids"},
      {of_host, std::nullopt, "host's pids"},
      {of_host, false, ""},
      {{.used = kGiB, .is_mps_server = true}, true, "MPS"},
      {{.used = kGiB}, true, ""}};
  for (const auto& [user, is_open, wanted] : kCases) {
    NodeDriver run({.memory = {.max_vram = {{kGiB}}}});
    GpuSample gpu = GpuWith({user});
    gpu.is_open_in_job = is_open;
    for (int sample = 0; sample < 3; ++sample) SampleGpu(run, gpu);
    ASSERT_EQ(run.found.size(), *wanted != '\0' ? 1U : 0U) << wanted;
    for (const std::string& line : run.Headlines()) EXPECT_THAT(line, HasSubstr(wanted));
  }
}

TEST(MemoryDiagnoser, UnifiedMemoryHasNoLimitOfItsOwn) {
  NodeDriver run({});
  for (Bytes mib = 100; mib < 900; ++mib) SampleGpu(run, {.users = {{7, mib * kMiB, IdOf(0)}}});
  EXPECT_THAT(run.found, IsEmpty());
  EXPECT_FALSE(run.diagnosers.memory.vram().OutlookOf(0).value().room);
}

TEST(MemoryDiagnoser, AnXidIsToldOnceUnlessItIsAnothersOrComesOfAKill) {
  NodeDriver run({});
  run.node.gpus_at_start = {run.now, {{.index = 0}, {.index = 1, .is_of_job = false}}};
  run.node.gpus.xids = {{79, 0, "node"}, {79, 0, "node"}, {45, 0, "node"}, {48, 1, "node"}};
  run.Take(news::GpusSampled{});
  EXPECT_THAT(run.Headlines(), ElementsAre(HasSubstr("Xid 79 on GPU 0 of node")));
}

}  // namespace
}  // namespace rankrun
