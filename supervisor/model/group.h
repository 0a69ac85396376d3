#pragma once

// What is known of a process group that does not form.

#include <set>

#include "supervisor/model/python_process.h"
#include "supervisor/model/rank_id.h"

namespace rankrun {

struct GroupSample {
  RankId id;
  GroupState group;
  bool has_agent = true;
  bool has_ended = false;
  bool is_at_store = true;  // it may have a connection to it
};
RANKRUN_FIELDS(GroupSample, id, group, has_agent, has_ended, is_at_store)

// The ranks that have got equally far.
struct GroupPlace {
  enum class Kind { kAtStore, kEnded, kNotSeen, kNotBegun, kJoined, kDialling };

  Kind kind = Kind::kNotSeen;
  GroupState group;  // of the first
  std::set<int> ranks;
  std::set<std::string> hosts;
};
RANKRUN_FIELDS(GroupPlace, kind, group, ranks, hosts)

// The address of a peer that gloo or NCCL says it could not connect to.
struct UnreachablePeer {
  std::string address;
  bool by_nccl = false;
};
RANKRUN_FIELDS(UnreachablePeer, address, by_nccl)

struct GroupProblem {
  // The first three never mend by themselves.
  enum class Kind {
    kSameNumber,
    kSizesDiffer,
    kTooFewRanks,
    kAbsentRanks,
    kStoresDiffer,
    kLoopbackStore,
    kUnknownHost,
    kForeignAddress,
    kUnservedPort,
    kStoreUnreachable,
    kMadeAgain,
    kUnexplained
  };

  Kind kind = Kind::kUnexplained;
  GroupSample example;
  std::set<int> ranks;  // that it is about
  std::vector<GroupPlace> places;
  int served_port = 0;
  bool has_many_hosts = false;
  std::optional<UnreachablePeer> peer;  // if nothing else explains it

  bool is_certain() const { return kind <= Kind::kTooFewRanks; }
  // Whether the example has kept the others from meeting, and is not just one of them all.
  bool has_culprit() const {
    using enum Kind;
    return kind == kSameNumber || kind == kSizesDiffer || kind == kAbsentRanks ||
           kind == kLoopbackStore || kind == kUnknownHost || kind == kStoreUnreachable;
  }
};
RANKRUN_FIELDS(GroupProblem, kind, example, ranks, places, served_port, has_many_hosts, peer)

// Ranks that keep the others waiting in init_process_group.
struct MissingRanks {
  std::vector<GroupPlace> by_node;
  int world_size = 0;
  Duration since_first{};
  std::string store_host;
  int store_port = 0;
};

// The script dials a port of its own choosing, which nobody would serve.
struct OwnPort {
  std::string address;
  int port = 0;
  int given_port = 0;
};

}  // namespace rankrun
