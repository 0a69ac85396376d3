#include "rendezvous/membership.h"

#include <gmock/gmock.h>

namespace rankrun {
namespace {

using testing::ElementsAre;

std::vector<Candidate> CandidatesFor(const std::vector<NodeInfo>& nodes) {
  std::vector<Candidate> candidates;
  candidates.reserve(nodes.size());
  for (const NodeInfo& node : nodes)
    candidates.push_back({node.host, &node, std::ssize(candidates)});
  return candidates;
}

std::vector<NodeId> Sequence(const std::vector<NodeInfo>& nodes, int most = 99) {
  std::vector<NodeId> ids;
  for (const Candidate& node : LineUp(CandidatesFor(nodes), most)) ids.push_back(node.id);
  return ids;
}

TEST(Membership, TheHostComesFirstAndNamesSortByTheirNumbers) {
  EXPECT_THAT(
      Sequence({{"node66"}, {"node7"}, {.host = "zeta", .location = {.hosts = true}}, {"node08"}}),
      ElementsAre("zeta", "node7", "node08", "node66"));
}

TEST(Membership, GivenNodeRanksAreHonouredAndCloseUpInOrder) {
  const NodeInfo host{.host = "host", .location = {.hosts = true}};
  EXPECT_THAT(Sequence({host, {.host = "a", .node_rank = 2}, {.host = "b", .node_rank = 0}}),
              ElementsAre("b", "host", "a"));
  EXPECT_THAT(Sequence({{.host = "a", .node_rank = 2}, {.host = "b", .node_rank = 1}}),
              ElementsAre("b", "a"));
}

TEST(Membership, LatecomersAreTheSpares) {
  EXPECT_THAT(Sequence({{"c"}, {"b"}, {"a"}}, 2), ElementsAre("b", "c"));
}

TEST(Membership, NodeZeroIsAdvertisedByAnAddressThatWasSeenToWork) {
  const NodeInfo host{.host = "a", .location = {.outward = "172.17.0.1", .hosts = true}};
  const NodeInfo beside{.host = "b", .location = {"127.0.0.1", "127.0.1.1", "172.17.0.1"}};
  const NodeInfo remote{.host = "c", .location = {"10.0.0.3", "10.0.0.1", "10.0.0.3"}};
  EXPECT_EQ(AddressOfFirst(CandidatesFor({host, beside, remote})), "10.0.0.1");
  EXPECT_EQ(AddressOfFirst(CandidatesFor({remote, host})), "10.0.0.3");
  EXPECT_EQ(AddressOfFirst(CandidatesFor({host, beside})), "127.0.0.1");
}

}  // namespace
}  // namespace rankrun
