#include "base/result.h"
#include "base/text.h"
#include "host/net/net.h"
#include "supervisor/report/closing_block.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

namespace {

std::string StoreOf(const GroupState& group) {
  return group.port != 0 ? FormatEndpoint(group.address, group.port) : group.address;
}

std::string WhoIsAt(const GroupPlace& place) {
  return fmt::format("{} ({})", RanksNamed(place.ranks, 8),
                     JoinSome({place.hosts.begin(), place.hosts.end()}, place.hosts.size(), 3));
}

std::string WhereInGroup(const GroupPlace& place) {
  using enum GroupPlace::Kind;
  switch (place.kind) {
    case kAtStore:
      return "at the store, waiting for peers";
    case kEnded:
      return "ended before init_process_group";
    case kNotBegun:
      return "not yet in init_process_group";
    case kJoined:
      return "past init_process_group";
    case kDialling:
      return "waiting for the store at " + StoreOf(place.group);
    case kNotSeen:
      break;
  }
  return "not seen";
}

std::pair<std::string, std::string> WhyAndFix(const GroupProblem& problem) {
  using enum GroupProblem::Kind;
  const auto& [id, one, has_agent, has_ended, is_at_store] = problem.example;
  const int served_port = problem.served_port;
  const std::string ranks = RanksNamed(problem.ranks, 8);
  const char* use_given = "leave MASTER_ADDR and MASTER_PORT as the script is given them";
  const char* leave_out =
      "leave rank and world_size out of init_process_group, which then reads RANK and WORLD_SIZE";
  switch (problem.kind) {
    case kSameNumber:
      return {
          fmt::format("{} gave init_process_group the same rank, {}{}", ranks, one.rank.value_or(0),
                      one.rank == id.local_rank ? ", which is their LOCAL_RANK" : ""),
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
              has_ended ? "have every rank call it"
                        : "see what keeps them with rankrun stacks, or give init_process_group "
                          "a longer timeout"};
    case kStoresDiffer:
      return {fmt::format("the ranks dial different ports, as {} does {}", RanksNamed({id.rank}, 1),
                          one.port),
              use_given};
    case kLoopbackStore:
      return {fmt::format("{} dial {}, which is their own node, but the store is on rank 0's",
                          ranks, one.address),
              use_given};
    case kUnknownHost:
      return {fmt::format("{} cannot look up the name {}", id.host, Quoted(one.address)),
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

void Word(const GroupProblem& fact, Account& account) {
  using enum GroupProblem::Kind;
  account.what = fact.kind == kSameNumber
                     ? "gave init_process_group another rank's number, and the group had not formed"
                 : fact.kind == kSizesDiffer
                     ? "gave init_process_group a wrong world_size, and the group had not formed"
                 : fact.kind == kAbsentRanks ? "had not come to init_process_group"
                 : fact.has_culprit()        ? "had not reached the store of its process group"
                                             : "could not form its process group";
  if (!fact.has_culprit()) account.rank.reset();
  std::vector<std::string> places;
  for (const GroupPlace& place : fact.places)
    places.push_back(WhoIsAt(place) + " " + WhereInGroup(place));
  account.Add("ranks", Join(places, "; "));
  if (fact.peer) return Word(*fact.peer, account);
  const auto [why, fix] = WhyAndFix(fact);
  account.Add("why", why);
  if (!fix.empty()) account.Add("try", fix);
}

void Word(const UnreachablePeer& fact, Account& account) {
  const std::string fix = fmt::format("set {}_SOCKET_IFNAME to the interface that the nodes share",
                                      fact.by_nccl ? "NCCL" : "GLOO");
  if (IsLoopback(fact.address)) {
    account.Add("why", fmt::format("a peer on another node offered the loopback address {}, which "
                                   "is what its host name maps to",
                                   fact.address));
    return account.Add("try", fix + ", or give the name its real address in /etc/hosts");
  }
  account.Add("why", fmt::format("a peer offered the address {}, and this node cannot connect to "
                                 "it: another interface's, or behind a firewall",
                                 fact.address));
  account.Add("try", fix);
}

std::string Describe(const GroupProblem& found) {
  return ClosingBlock("training has not started, as the process group does not form",
                      AccountOf({.facts = {found}}), {});
}

std::string Describe(const MissingRanks& found) {
  std::vector<std::string> nodes;
  int64_t absent = 0;
  for (const GroupPlace& node : found.by_node) {
    nodes.push_back(WhoIsAt(node));
    absent += std::ssize(node.ranks);
  }
  Account account;
  account.Add("missing", JoinSome(nodes, nodes.size(), 8));
  account.Add("try", "see what they are doing, and that they can reach " +
                         FormatEndpoint(found.store_host, found.store_port));
  return ClosingBlock(
      fmt::format(
          "training has not started: {} of {} ranks reached init_process_group, the first {} ago",
          found.world_size - absent, found.world_size, FormatDuration(found.since_first)),
      account, {});
}

std::string Describe(const OwnPort& found) {
  return fmt::format(
      "the script dials port {} in place of its MASTER_PORT, {}, so the store is served there too",
      found.port, found.given_port);
}

}  // namespace rankrun
