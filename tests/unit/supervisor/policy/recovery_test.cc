#include <gmock/gmock.h>

#include "base/text.h"
#include "supervisor/diagnose/failure/explain.h"
#include "supervisor/policy/fitness.h"
#include "supervisor/policy/recovery.h"
#include "tests/support/cluster_simulation.h"
#include "tests/support/job_driver.h"

namespace rankrun {
namespace {

constexpr const char* kEcc = "RuntimeError: CUDA error: uncorrectable ECC error encountered";
constexpr const char* kAssert = "RuntimeError: CUDA error: device-side assert triggered";

std::string RaisedAt(int line, const std::string& error) {
  return fmt::format(
      "Traceback (most recent call last):\n  File \"train.py\", line {}, in f\n    step()\n{}",
      line, error);
}

struct Fate {
  std::string traceback;  // a kill, if there is none
  int64_t steps = 0;
  std::optional<Saves> saves;
  Duration lasted = 1min;
};

Saves SavedAt(int count, const std::string& name, int64_t steps) {
  return {.count = count, .name = name, .main_file = name, .steps = steps};
}

// What follows each attempt: r for a restart, b for one that blocks launches, and x for the end.
std::string Play(const std::vector<Fate>& fates,
                 const Rules& rules = {.is_unattended = true, .max_restarts = 3}) {
  Counters counters;
  AttemptSummary summary;
  std::string story;
  for (const Fate& fate : fates) {
    summary.lasted = fate.lasted;
    summary.steps = fate.steps;
    summary.saves = fate.saves.value_or(summary.saves);
    const FailureFacts facts{
        .traceback = fate.traceback,
        .status = fate.traceback.empty() ? ExitStatus{.signal = SIGKILL} : ExitStatus{.code = 1}};
    if (rules.is_unattended) NoteProgress(summary, counters);
    if (std::holds_alternative<Verdict>(
            AfterFailure(rules, counters, Explain(facts), summary).next))
      return story + "x";
    story += counters.lessons.blocks_launches ? "b" : "r";
  }
  return story;
}

TEST(Recovery, WhatFollowsGoesByTheCauseAndByProgress) {
  const std::string typo = RaisedAt(7, "NameError: name 'x' is not defined");
  const std::string odd = RaisedAt(7, "RuntimeError: the loss is nan at step 12");
  const std::string outage = RaisedAt(7, "ConnectionRefusedError: [Errno 111] Connection refused");
  const std::vector<std::pair<std::vector<Fate>, std::string>> kCases = {
      {{{typo}, {typo}}, "rx"},
      {{{odd}, {RaisedAt(7, "RuntimeError: the loss is nan at step 13")}}, "rx"},
      {{{typo}, {RaisedAt(8, "NameError: name 'x' is not defined")}, {odd}, {typo}}, "rrrx"},
      {{{typo}, {}, {typo}}, "rrx"},
      {{{outage}, {outage}, {outage}, {outage}}, "rrrx"},
      {{{}, {}, {}, {}}, "rrrx"},
      // A peer may have run a step ahead.
      {{{odd, 100}, {odd, 200}, {odd, 201}}, "rrx"},
      // From its save at step 50, it gets to 60, 70 and 70.
      {{{odd, 60, SavedAt(1, "a", 50)}, {odd, 20}, {odd, 20}}, "rrx"},
      {{{}, {}, {}, {"", 9, SavedAt(1, "a", 5)}, {}, {}, {}}, "rrrrrrx"},
      // It never resumes, and saves in a new folder each time.
      {{{odd, 60, SavedAt(1, "v1/step50", 50)},
        {odd, 60, SavedAt(2, "v2/step50", 50)},
        {odd, 60, SavedAt(3, "v3/step50", 50)}},
       "rrx"},
      {{{odd, 0, {}, 10s}, {odd, 0, {}, 1min}, {odd, 0, {}, 90s}}, "rrx"},
      {{{RaisedAt(7, kAssert)}, {RaisedAt(9, kAssert)}, {RaisedAt(5, kAssert)}}, "rbx"},
      {{{RaisedAt(7, kAssert), 0, {}, 3h}, {RaisedAt(7, kAssert), 0, {}, 3h}}, "rx"},
      {{{RaisedAt(7, kAssert)}, {RaisedAt(7, kAssert), 9, SavedAt(1, "a", 5)}}, "rr"},
  };
  for (const auto& [fates, story] : kCases) EXPECT_EQ(Play(fates), story) << fates[0].traceback;
  EXPECT_EQ(Play({{typo}, {typo, 99}, {typo, 999}}, {.max_restarts = 2}), "rrx");
  EXPECT_EQ(Play({{RaisedAt(7, kAssert)}, {RaisedAt(7, kAssert)}},
                 {.is_unattended = true, .max_restarts = 3, .has_own_launch_blocking = true}),
            "rx");
}

TEST(Recovery, AJobThatOnlyWritesTheSameSaveAgainComesToAnEnd) {
  std::vector<Fate> fates;
  fates.reserve(99);
  for (int count = 1; count < 99; ++count)
    fates.push_back({RaisedAt(7, "KeyError: 1"), 5, SavedAt(count, "ckpt.pt", 5)});
  EXPECT_EQ(Play(fates), std::string(21, 'r') + "x");
}

TEST(Recovery, ABlockageClearsOnEvidence) {
  const Blockage disk{.disk = "/data", .bytes = 100};
  EXPECT_TRUE(HasCleared(disk, 100, 100) && !HasCleared(disk, 0, 99));
  const Blockage quota{.disk = "/data", .bytes = 100, .needs_change = true};
  EXPECT_TRUE(HasCleared(quota, 500, 600) && !HasCleared(quota, 500, 500));
  const Blockage gpu{.bytes = 50};
  EXPECT_TRUE(HasCleared(gpu, 100, 50) && !HasCleared(gpu, 100, 51));
}

TEST(Recovery, ASpareIsIdleAndRenumbersNoGpuInUse) {
  // u is used, f is free, and s is a stranger's.
  const std::tuple<std::string, std::vector<int>, std::string> kCases[] = {
      {"uuff", {0}, "3,1,2"},  {"uufs", {1}, "0,2"},     {"uuff", {0, 1}, "3,2"},
      {"uuff", {1, 3}, "0,2"}, {"uuf", {0, 1}, "unfit"}, {"ufu", {0}, "unfit"},
      {"uus", {0}, "unfit"},   {"uus", {2}, "0,1,2"}};
  for (const auto& [states, broken, expected] : kCases) {
    std::vector<GpuSeat> seats;
    seats.reserve(states.size());
    for (int gpu = 0; gpu < std::ssize(states); ++gpu)
      seats.push_back({gpu, "", std::to_string(gpu), states[gpu] == 'u', states[gpu] != 's'});
    std::vector<Xid> xids = {{43, 1}};
    for (const int gpu : broken) xids.push_back({48, gpu});
    const bool is_fit = WhyUnfit(ReviewHardware(std::nullopt, xids, seats)).empty();
    EXPECT_EQ(is_fit ? NamesOf(seats) : "unfit", expected) << states;
  }
}

// A job of 20 saves, whose attempts meet one seeded fault after another.
class FaultyJob {
 public:
  explicit FaultyJob(ClusterSimulation& world) : world_(world), saves_to_fault_(world.Pick(4)) {
    world.job = [this](Node& node, const action::StartAttempt& start) { Start(node, start); };
  }

  std::set<std::string> broken;
  std::map<std::string, int> hangs;
  std::vector<std::string> starts_on_broken;

 private:
  using Node = ClusterSimulation::Node;
  static constexpr int kSaves = 20;

  void Start(Node& node, const action::StartAttempt& start) {
    const std::string& host = node.job.state().info.host;
    if (std::ranges::count(start.lessons.exclusions, host, &BadNode::host) > 0)
      starts_on_broken.push_back(host);
    if (std::exchange(attempt_, start.number) != start.number) {
      saves_ = std::min(saves_to_fault_ == 0 ? 0 : world_.Pick(saves_to_fault_ + 1),
                        kSaves - start.saves.count);
      culprit_ = world_.Pick(start.placement.nodes);
      fault_ = start.saves.count + saves_ == kSaves ? -1 : world_.Pick(9);
    }
    const auto in = [&](Duration delay, const std::function<void()>& task) {
      world_.In(delay, [&node, task, attempt = start.number] {
        if (node.attempt == attempt && node.running.contains(0)) task();
      });
    };
    if (saves_ > 0) {
      in(5s, [this, &node, saves = saves_, nodes = start.placement.nodes] {
        world_.Send(node, event::SavesChanged{.saves = {.count = saves, .name = "last", .bytes = 1},
                                              .progress = {.parts = saves * nodes,
                                                           .resumption = Resumption::kFromLast},
                                              .may_stop = true});
      });
    }
    if (fault_ < 0) in(20s, [this, &node] { world_.EndRank(node, 0, {}); });
    if (fault_ >= 0 && start.placement.node_rank == culprit_)
      in(15s, [this, &node, fault = fault_] { Strike(node, fault); });
  }

  void Strike(Node& node, int fault) {
    const std::string& host = node.job.state().info.host;
    const char* kErrors[] = {kEcc, kAssert, "NameError: name 'x' is not defined",
                             "OSError: [Errno 28] No space left on device"};
    if (fault == 0) broken.insert(host);
    if (fault < 4) return world_.EndRank(node, 0, {.code = 1}, RaisedAt(7, kErrors[fault]));
    if (fault == 4) return world_.EndRank(node, 0, {.signal = SIGKILL});
    if (fault == 5 && world_.Pick(4) == 0) return world_.Kill(node);
    if (fault == 5) return world_.Send(node, event::Ordered{{.is_immediate = true}});
    ++hangs[host];
    const Cause hang{.kind = CauseKind::kHang,
                     .exit_code = 124,
                     .rank = node.job.attempt()->ranks()[0].id,
                     .facts = {HangTimeout{2min}, Standstill{.end = Standstill::End::kRankrun}}};
    world_.Send(node, event::Trouble{.cause = hang});
  }

  ClusterSimulation& world_;
  int saves_to_fault_;  // at most; with 0 the job never gets anywhere
  int attempt_ = -1;
  int saves_ = 0;
  int culprit_ = 0;
  int fault_ = 0;
};

TEST(Recovery, NoRunOfFaultsLoopsOrExcludesANodeWithoutEvidence) {
  std::map<std::string, int> endings;
  for (int seed = 0; seed < 360 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    const int min = 1 + seed % 3;
    const Quorum quorum{
        .min = min, .max = std::max(2, min + seed / 3 % 2), .join_timeout = 90s, .last_call = 4s};
    const Rules rules{.is_unattended = true,
                      .max_restarts = 1 + seed / 6 % 5,
                      .requeues = seed / 30 % 2 == 0,
                      .shutdown_timeout = 5s,
                      .waits_for_saves = true};
    ClusterSimulation world(seed, rules, quorum, seed / 60 % 2 == 0);
    FaultyJob job(world);
    for (int node = 0, nodes = quorum.max + world.Pick(4); node < nodes; ++node)
      world.Launch({fmt::format("node{}", node)});
    world.Run(1000h);

    EXPECT_THAT(world.violations, testing::IsEmpty());
    EXPECT_THAT(job.starts_on_broken, testing::IsEmpty());
    int speakers = 0;
    for (const auto& node : world.nodes) {
      EXPECT_FALSE(node.alive) << "it never ended";
      if (!node.heard_verdict) continue;
      const Plan& plan = node.job.plan();
      EXPECT_LE(plan.counters.restarts, rules.max_restarts * (plan.saves.count + 2));
      for (const BadNode& bad : plan.counters.lessons.exclusions)
        EXPECT_TRUE(job.broken.contains(bad.host) || job.hangs[bad.host] >= 2) << bad.why;
      if (!node.job.speaks_for_job()) continue;
      ++speakers;
      ++endings[plan.verdict.needs_other_nodes ? "needs nodes"
                                               : std::to_string(plan.verdict.exit_code)];
      if (plan.verdict.exit_code == 0 && !plan.counters.lessons.exclusions.empty())
        ++endings["finished without a node"];
    }
    EXPECT_EQ(speakers,
              std::ranges::any_of(world.nodes, &ClusterSimulation::Node::heard_verdict) ? 1 : 0);
  }
  for (const char* ending : {"0", "1", "124", "needs nodes", "finished without a node"})
    EXPECT_GT(endings[ending], 3) << ending;
}

TEST(Recovery, AStopOrderWaitsForTheNextSaveAndOutlastsAFailure) {
  JobDriver driver({.max_restarts = 5, .waits_for_saves = true}, 1);
  EXPECT_EQ(driver.Send(event::Ordered{{.is_stop = true}}), "");
  driver.Exits(0, {.code = 1});
  EXPECT_EQ(driver.CleansUp(), "exit");
  EXPECT_EQ(driver.job.verdict().exit_code, 143);
  EXPECT_EQ(driver.job.plan().counters.restarts, 0);
}

}  // namespace
}  // namespace rankrun
