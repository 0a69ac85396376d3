#include "supervisor/report/group_diagnosis.h"

#include <map>

#include "base/text.h"
#include "host/net/net.h"

namespace rankrun {

namespace {

std::string RanksNamed(const std::set<int>& ranks) {
  return fmt::format("rank{} {}", ranks.size() > 1 ? "s" : "", FormatRanges(ranks, 8));
}

std::string StoreOf(const GroupSample& sample) {
  return sample.port != 0 ? FormatEndpoint(sample.address, sample.port) : sample.address;
}

std::string WhereInGroup(const GroupSample& sample, int joins) {
  using enum GroupState::Stage;
  if (!sample.has_agent) return "not seen";
  if (sample.joins < joins)
    return sample.has_ended ? "ended before init_process_group" : "not yet in init_process_group";
  if (sample.stage == kDialling) return "waiting for the store at " + StoreOf(sample);
  return sample.stage == kConnecting ? "at the store, waiting for peers"
                                     : "past init_process_group";
}

Detail WhoIsWhere(const std::vector<GroupSample>& samples) {
  int joins = 0;
  for (const GroupSample& sample : samples)
    joins = std::max(joins, sample.is_forming() ? sample.joins : 0);
  std::map<std::string, std::pair<std::set<int>, std::set<std::string>>> places;
  for (const GroupSample& sample : samples) {
    auto& [ranks, hosts] = places[WhereInGroup(sample, joins)];
    ranks.insert(sample.rank);
    hosts.insert(sample.host);
  }
  std::vector<std::string> parts;
  for (const auto& [place, who] : places) {
    const auto& [ranks, hosts] = who;
    if (parts.size() < 4)
      parts.push_back(fmt::format("{} ({}) {}", RanksNamed(ranks),
                                  JoinSome({hosts.begin(), hosts.end()}, hosts.size(), 3), place));
  }
  return {"ranks", Join(parts, "; ")};
}

std::pair<std::string, std::string> WhyAndFix(const GroupProblem& problem, int served_port) {
  using enum GroupProblem::Kind;
  const GroupSample& one = problem.example;
  const std::string ranks = RanksNamed(problem.ranks);
  const char* use_given = "leave MASTER_ADDR and MASTER_PORT as the script is given them";
  const char* leave_out =
      "leave rank and world_size out of init_process_group, which then reads RANK and WORLD_SIZE";
  switch (problem.kind) {
    case kSameNumber:
      return {
          fmt::format("{} gave init_process_group the same rank, {}{}", ranks, *one.claimed_rank,
                      one.claimed_rank == one.local_rank ? ", which is their LOCAL_RANK" : ""),
          leave_out};
    case kSizesDiffer:
      return {fmt::format("{} gave init_process_group a world_size of {}, and the others another",
                          ranks, one.world_size),
              leave_out};
    case kTooFewRanks:
      return {fmt::format("the script gives a world_size of {}, but the job has {}", one.world_size,
                          Counted(problem.ranks.size(), "rank")),
              leave_out};
    case kAbsentRanks:
      return {fmt::format("{} did not come to init_process_group", ranks),
              one.has_ended ? "have every rank call it"
                            : "see what keeps them with rankrun stacks, or give init_process_group "
                              "a longer timeout"};
    case kStoresDiffer:
      return {fmt::format("the ranks dial different ports, as {} does {}", RanksNamed({one.rank}),
                          one.port),
              use_given};
    case kLoopbackStore:
      return {fmt::format("{} dial {}, which is their own node, but the store is on rank 0's",
                          ranks, one.address),
              use_given};
    case kUnknownHost:
      return {fmt::format("{} cannot look up the name {}", one.host, Quoted(one.address)),
              "give --master-addr an IP address, and leave MASTER_ADDR as the script is given it"};
    case kForeignAddress:
      return {fmt::format("MASTER_ADDR is {}, which is no node of this job", one.address),
              "give --master-addr an address of node 0; a job on one node needs none"};
    case kUnservedPort:
      return {
          fmt::format(
              "the script dials port {}, which nobody serves{}", one.port,
              served_port != 0 ? fmt::format("; the store is on port {}", served_port) : ""),
          fmt::format("{}{}", use_given, served_port != 0 ? ", or add --store-host rank0" : "")};
    case kStoreUnreachable:
      return {fmt::format("{} cannot reach the store at {}", ranks, StoreOf(one)),
              "check the firewall, and that this address is one of node 0's"};
    case kMadeAgain:
      return {
          "the group is being made again, and the store still has the ranks' addresses from the "
          "time before",
          "add --store-host rank0, which gives each group a new store, or keep one group for the "
          "whole job"};
    case kUnexplained:
      break;
  }
  return {"its process group never formed", ""};
}

}  // namespace

std::vector<Detail> Describe(const GroupProblem& problem, const std::vector<GroupSample>& samples,
                             int served_port) {
  const auto [why, fix] = WhyAndFix(problem, served_port);
  std::vector<Detail> details = {WhoIsWhere(samples), {"why", why}};
  if (!fix.empty()) details.push_back({"try", fix});
  return details;
}

std::vector<Detail> Describe(const UnreachablePeer& peer) {
  const std::string fix = fmt::format("set {}_SOCKET_IFNAME to the interface that the nodes share",
                                      peer.by_nccl ? "NCCL" : "GLOO");
  if (IsLoopback(peer.address)) {
    return {{"why", fmt::format("a peer on another node offered the loopback address {}, which is "
                                "what its host name maps to",
                                peer.address)},
            {"try", fix + ", or give the name its real address in /etc/hosts"}};
  }
  return {{"why", fmt::format("a peer offered the address {}, and this node cannot connect to it: "
                              "another interface's, or behind a firewall",
                              peer.address)},
          {"try", fix}};
}

std::string DescribeOwnPort(int port, int given_port) {
  return fmt::format(
      "the script dials port {} in place of its MASTER_PORT, {}, so the store is served there too",
      port, given_port);
}

}  // namespace rankrun
