#include <gmock/gmock.h>

#include <csignal>

#include "base/sha256.h"
#include "base/text.h"
#include "rendezvous/builtin/frames.h"
#include "rendezvous/etcd/long_mail.h"
#include "supervisor/nodes/plan_json.h"
#include "tests/unit/cluster_simulation.h"

namespace rankrun {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::vector<Candidate> CandidatesFor(const std::vector<NodeInfo>& nodes) {
  std::vector<Candidate> candidates;
  candidates.reserve(nodes.size());
  for (const NodeInfo& node : nodes)
    candidates.push_back({node.host, &node, std::ssize(candidates)});
  return candidates;
}

std::vector<NodeId> Order(const std::vector<NodeInfo>& nodes, int most = 99) {
  std::vector<NodeId> ids;
  for (const Candidate& node : LineUp(CandidatesFor(nodes), most)) ids.push_back(node.id);
  return ids;
}

TEST(Membership, TheHostComesFirstAndNamesSortByTheirNumbers) {
  EXPECT_THAT(
      Order({{"node66"}, {"node7"}, {.host = "zeta", .location = {.hosts = true}}, {"node08"}}),
      ElementsAre("zeta", "node7", "node08", "node66"));
}

TEST(Membership, GivenNodeRanksAreHonouredAndCloseUpInOrder) {
  const NodeInfo host{.host = "host", .location = {.hosts = true}};
  EXPECT_THAT(Order({host, {.host = "a", .node_rank = 2}, {.host = "b", .node_rank = 0}}),
              ElementsAre("b", "host", "a"));
  EXPECT_THAT(Order({{.host = "a", .node_rank = 2}, {.host = "b", .node_rank = 1}}),
              ElementsAre("b", "a"));
}

TEST(Membership, LatecomersAreTheSpares) {
  EXPECT_THAT(Order({{"c"}, {"b"}, {"a"}}, 2), ElementsAre("b", "c"));
}

TEST(Membership, NodeZeroIsAdvertisedByAnAddressThatWasSeenToWork) {
  const NodeInfo host{.host = "a", .location = {.outward = "172.17.0.1", .hosts = true}};
  const NodeInfo beside{.host = "b", .location = {"127.0.0.1", "127.0.1.1", "172.17.0.1"}};
  const NodeInfo remote{.host = "c", .location = {"10.0.0.3", "10.0.0.1", "10.0.0.3"}};
  EXPECT_EQ(AddressOfFirst(CandidatesFor({host, beside, remote})), "10.0.0.1");
  EXPECT_EQ(AddressOfFirst(CandidatesFor({remote, host})), "10.0.0.3");
  EXPECT_EQ(AddressOfFirst(CandidatesFor({host, beside})), "127.0.0.1");
}

TEST(Membership, APlanSurvivesTheWire) {
  const Cause cause{
      .kind = CauseKind::kOom, .rank = 7, .host = "n\"1", .after = 1500ms, .details = {{"a", "b"}}};
  const Plan plan{
      .phase = Plan::Phase::kStopping, .ledger = {3, 2, 1}, .findings = {.failure = cause}};
  EXPECT_EQ(Decoded<Plan>(*Json::Parse(Encode(plan).Compact())), plan);
}

// The expected values are from Python's hashlib and hmac.
TEST(Frames, SealsAreHmacSha256) {
  EXPECT_EQ(ToHex(Sha256("")), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(ToHex(Sha256(std::string(56, 'a'))),
            "b35439a4ac6f0948b6d6f9e3c6af0f5f590ce20f1bde7090ef7970686ec6738a");
  EXPECT_EQ(ToHex(HmacSha256(std::string(100, 'k'), std::string(1000, 'm'))),
            "6f9a8e13def757dd3ec42066e0030ab9a39a34057fa4e1ff1ee8ce97d46e53d4");
}

TEST(Frames, AFrameCannotBeReplayedOrForged) {
  FrameCodec node;
  FrameCodec hub;
  FrameCodec other_hub;
  node.Seal("secret", "nonces", false);
  hub.Seal("secret", "nonces", true);
  other_hub.Seal("other", "nonces", true);
  const std::string first = node.Encode("1");
  const std::string second = node.Encode("2");
  hub.Feed(first + second + second);
  other_hub.Feed(first);
  EXPECT_EQ((*hub.Next())->integer(), 1);
  EXPECT_EQ((*hub.Next())->integer(), 2);
  EXPECT_EQ(hub.Next().error().number, EACCES);
  EXPECT_THAT(other_hub.Next().error().message, HasSubstr("RANKRUN_TOKEN"));
}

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
      if (fault == 3)
        world.Send(node, event::RecycleRequested{{.kind = CauseKind::kRssBudget, .local_rank = 0}});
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
    const Seat& first = started[0].first;
    std::set<int> ranks;
    for (const auto& [seat, count] : started) {
      EXPECT_EQ(std::pair(seat.nodes, seat.world_size), std::pair(first.nodes, first.world_size));
      for (int rank = seat.first_rank; rank < seat.first_rank + count; ++rank) {
        EXPECT_TRUE(rank < seat.world_size && ranks.insert(rank).second) << "rank " << rank;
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
      const Ledger& ledger = node.job.plan().ledger;
      EXPECT_LE(ledger.restarts, quorum.elastic() ? *failures : rules.max_restarts);
      EXPECT_FALSE(verdict->cause && verdict->cause->blames_peer);
      endings["re-formed"] += ledger.reforms > 0 && verdict->exit_code == 0 ? 1 : 0;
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

TEST(LongMail, PartsOfAnyOrderMakeTheLetterAndALaterOneReplacesIt) {
  std::string text;
  for (int count = 0; count < 200000; ++count) text += "\"\xe2\x82\xac";
  const std::vector<Json> parts = SplitMail(2, Json(text).Compact());
  ASSERT_EQ(parts.size(), 4);
  MailParts inbox;
  EXPECT_FALSE(inbox.Add(SplitMail(1, Json(text + text).Compact())[5]));
  for (const int number : {1, 2, 3}) {
    EXPECT_LT(parts[number].Compact().size(), kLongestWholeMail + 100);
    EXPECT_FALSE(inbox.Add(parts[number]));
  }
  EXPECT_TRUE(inbox.Add(parts[0]) == Json(text));
}

}  // namespace
}  // namespace rankrun
