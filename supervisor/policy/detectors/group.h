#pragma once

// Tells why a process group does not form.

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "supervisor/policy/python_process.h"

namespace rankrun {

struct GroupSample {
  int rank = 0;  // that it was given
  int local_rank = 0;
  std::string host;
  bool has_agent = true;
  bool has_ended = false;
  GroupState::Stage stage = GroupState::Stage::kNotBegun;
  Duration waited{};
  int joins = 0;
  std::optional<int> claimed_rank;
  int world_size = 0;
  std::string address;
  int port = 0;
  bool expects_server = false;
  // Of the address that it dials, as its own node sees it.
  bool address_is_known = true;
  bool address_is_own = true;
  bool address_is_loopback = false;

  bool is_forming() const {
    return stage == GroupState::Stage::kDialling || stage == GroupState::Stage::kConnecting;
  }
};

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

  bool is_certain() const { return kind <= Kind::kTooFewRanks; }
};

struct GroupSetting {
  bool has_all_ranks = false;  // every rank of the job is among the samples
  int served_port = 0;
};

// Nothing if no rank is forming a group.
std::optional<GroupProblem> DiagnoseGroup(const std::vector<GroupSample>& samples,
                                          const GroupSetting& setting);

// The address of a peer that gloo or NCCL says it could not connect to.
struct UnreachablePeer {
  std::string address;
  bool by_nccl = false;
};
std::optional<UnreachablePeer> FindUnreachablePeer(std::string_view traceback);
// Whether an error in init_process_group is one of waiting or connecting.
bool IsFailureToMeet(std::string_view traceback);

}  // namespace rankrun
