#include <gmock/gmock.h>

#include <csignal>

#include "base/text.h"
#include "tests/support/cluster_simulation.h"

namespace rankrun {
namespace {

using testing::IsEmpty;

void StartTwo(ClusterSimulation& world) {
  world.Launch({"a"});
  world.Launch({"b"});
}

TEST(Membership, ARankThatIsPreemptedJustBeforeItsLauncherIsNoFailure) {
  ClusterSimulation world(1, {}, {.min = 1, .max = 2}, false);
  StartTwo(world);
  world.In(10s, [&] { world.EndRank(world.nodes[1], 0, {.signal = SIGTERM}); });
  world.In(10s + 100ms, [&] { world.Send(world.nodes[1], event::StopRequested{SIGTERM}); });
  world.Run();
  EXPECT_EQ(world.nodes[0].job.verdict().exit_code, 0);
}

TEST(Membership, ANodeThatHasFinishedCanGo) {
  for (const bool killed : {true, false}) {
    ClusterSimulation world(1, {}, {.min = 2, .max = 2}, false);
    StartTwo(world);
    world.In(10s, [&] { world.EndRank(world.nodes[1], 0, {}); });
    world.In(20s, [&] {
      killed ? world.Kill(world.nodes[1])
             : world.Send(world.nodes[1], event::StopRequested{SIGTERM});
    });
    world.Run();
    EXPECT_EQ(world.nodes[0].job.verdict().exit_code, 0);
    EXPECT_EQ(world.starts.size(), 1);
  }
}

// Returns how many ranks were made to fail.
std::shared_ptr<int> PlanFaults(ClusterSimulation& world, const Quorum& quorum) {
  auto failures = std::make_shared<int>();
  const auto moment = [&](int seconds) {
    return std::chrono::milliseconds(world.Pick(seconds * 1000));
  };
  const bool numbered = quorum.needs_node_ranks || world.Pick(4) == 0;
  for (int node = 0, nodes = quorum.min + world.Pick(4); node < nodes; ++node) {
    const NodeInfo info{.host = fmt::format("node{}", world.Pick(100)),
                        .role = world.Pick(2) == 0 ? "trainer" : "server",
                        .ranks = 1 + world.Pick(3),
                        .node_rank = numbered ? std::optional(node % quorum.max) : std::nullopt};
    world.In(moment(node < quorum.min ? 3 : 60), [&world, info] { world.Launch(info); });
  }
  for (int faults = world.Pick(6); faults > 0; --faults) {
    world.In(moment(world.Pick(2) == 0 ? 8 : 70), [&world, failures] {
      if (world.nodes.empty()) return;
      auto& node = world.nodes[world.Pick(static_cast<int>(world.nodes.size()))];
      const int fault = world.Pick(5);
      if (fault == 0) world.Kill(node);
      if (fault == 1) world.Cut(node, std::chrono::seconds(world.Pick(30)));
      if (fault == 2) world.Send(node, event::StopRequested{SIGTERM});
      if (fault == 3) world.Send(node, OverBudget(event::Trouble::Remedy::kRecycle, 0));
      if (fault == 4 && node.running.contains(0)) {
        ++*failures;
        world.EndRank(node, 0, {.code = 7});
      }
    });
  }
  return failures;
}

void ExpectUniqueAndCompleteRanks(const ClusterSimulation& world, const Quorum& quorum) {
  for (const auto& [attempt, started] : world.starts) {
    const Placement& first = started[0].first;
    std::set<int> ranks;
    for (const auto& [placement, count] : started) {
      EXPECT_EQ(std::pair(placement.nodes, placement.world_size),
                std::pair(first.nodes, first.world_size));
      for (int rank = placement.first_rank; rank < placement.first_rank + count; ++rank) {
        EXPECT_TRUE(rank < placement.world_size && ranks.insert(rank).second) << "rank " << rank;
      }
    }
    EXPECT_TRUE(first.nodes >= quorum.min && first.nodes <= quorum.max);
    // A node that goes just as an attempt starts does not start it.
    if (std::ssize(started) == first.nodes) {
      EXPECT_EQ(std::ssize(ranks), first.world_size);
    }
  }
}

TEST(Membership, AnyOrderOfJoinsDeathsDelaysAndPartitionsEnds) {
  std::map<std::string, int> endings;
  for (int seed = 0; seed < 4000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    const int min = 1 + seed % 3;
    const Quorum quorum{
        .min = min, .max = std::max(2, min + seed / 3 % 3), .join_timeout = 90s, .last_call = 4s};
    const Rules rules{
        .max_restarts = seed / 9 % 3, .shutdown_timeout = 5s, .checkpoint_timeout = 9s};
    ClusterSimulation world(seed, rules, quorum, seed / 27 % 2 == 0);
    const std::shared_ptr<int> failures = PlanFaults(world, quorum);
    world.Run();

    EXPECT_THAT(world.violations, testing::IsEmpty());
    ExpectUniqueAndCompleteRanks(world, quorum);
    std::optional<Verdict> verdict;
    for (const auto& node : world.nodes) {
      EXPECT_FALSE(node.alive) << "it never ended";
      if (!node.heard_verdict) continue;
      EXPECT_EQ(node.job.verdict(), verdict.value_or(node.job.verdict()));
      verdict = node.job.verdict();
      const Counters& counters = node.job.plan().counters;
      EXPECT_LE(counters.restarts, quorum.elastic() ? *failures : rules.max_restarts);
      EXPECT_FALSE(verdict->cause && verdict->cause->blames_peer);
      endings["re-formed"] += counters.reforms > 0 && verdict->exit_code == 0 ? 1 : 0;
    }
    if (verdict) ++endings[std::to_string(verdict->exit_code)];
  }
  for (const char* ending : {"0", "7", "125", "143", "re-formed"})
    EXPECT_GT(endings[ending], 50) << ending;
}

// The host hands its job over, and is restarted on the far side of a partition. Each side has
// faults.
TEST(Membership, OfTwoJobsWithOneIdTheNewerStopsWhenAPartitionHeals) {
  int rivalries = 0;
  for (int seed = 0; seed < 2000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    const Quorum quorum{.min = 1, .max = 4, .join_timeout = 90s, .last_call = 2s, .silence = 5s};
    const Rules rules{.max_restarts = 2, .shutdown_timeout = 3s, .checkpoint_timeout = 5s};
    ClusterSimulation older(seed, rules, quorum, false);
    ClusterSimulation newer(seed + 2000, rules, quorum, false);
    StartTwo(older);
    PlanFaults(older, quorum);
    older.In(6s, [&] { older.Send(older.nodes[0], event::StopRequested{SIGTERM}); });
    const Duration restart = 10s + std::chrono::seconds(older.Pick(10));
    newer.In(restart, [&] { PlanFaults(newer, quorum); });

    const Duration heal = restart + std::chrono::milliseconds(older.Pick(30000));
    older.Run(heal);
    newer.Run(heal);
    if (!older.Age() || !newer.Age()) continue;
    ++rivalries;
    ASSERT_TRUE(MustYield(*newer.Age(), older.Age()) && !MustYield(*older.Age(), newer.Age()));
    std::vector<const ClusterSimulation::Node*> training;
    for (const auto& node : newer.nodes) {
      if (!node.running.empty()) training.push_back(&node);
    }
    newer.Yield();
    newer.Run(heal + quorum.silence + 1s);  // one that is cut off from both has its lease
    for (const auto& node : newer.nodes) EXPECT_THAT(node.running, testing::IsEmpty());
    const size_t attempts = newer.starts.size();

    for (ClusterSimulation* world : {&older, &newer}) {
      world->Run();
      EXPECT_THAT(world->violations, testing::IsEmpty());
      for (const auto& node : world->nodes) EXPECT_FALSE(node.alive) << "it never ended";
    }
    EXPECT_EQ(newer.starts.size(), attempts);
    for (const auto* node : training)
      EXPECT_TRUE(node->was_killed || node->job.verdict().exit_code != 0);
  }
  EXPECT_GT(rivalries, 300);
}

}  // namespace
}  // namespace rankrun
