#pragma once

// Who may take part in a job, and in which place. Pure, and the same for every backend.

#include <optional>
#include <string>
#include <vector>

#include "base/units.h"

namespace rankrun {

inline constexpr int kMostNodes = 65536;
inline constexpr int kMostLocalRanks = 4096;

// Names one stay of a launcher at the rendezvous. One that comes back gets another.
using NodeId = std::string;

struct Quorum {
  int min = 1;
  int max = 1;
  Duration join_timeout = 10min;
  Duration last_call = 30s;  // from MIN nodes on, for more to come
  // A node that cannot be heard for this long has killed its ranks, and is lost.
  Duration silence = 15s;
  bool replaceable = true;        // a lost node may come back, or another in its place
  bool needs_node_ranks = false;  // each its own; otherwise they are only wishes
  bool preflight = false;         // nodes are checked before they first run the job

  bool elastic() const { return min < max; }
};

// What a node's connection to the rendezvous shows of its place in the network.
struct Location {
  std::string address;  // its own end
  std::string reached;  // the other end
  std::string outward;  // an address of its machine, for when both are loopback
  bool hosts = false;   // the built-in rendezvous runs in this launcher

  bool operator==(const Location&) const = default;
};

struct NodeInfo {
  std::string host;
  std::string role;
  int ranks = 1;
  std::optional<int> node_rank;
  int min_nodes = 1;
  int max_nodes = 1;
  std::string given_address;  // --local-addr
  Location location;
  bool preflight = false;
  std::string slurm_name;

  bool operator==(const NodeInfo&) const = default;
};

// A node's place in one attempt.
struct Placement {
  int node_rank = 0;
  int nodes = 1;
  int first_rank = 0;
  int world_size = 1;
  int first_role_rank = 0;
  int role_size = 1;

  bool operator==(const Placement&) const = default;
};

inline Placement PlacementAlone(int ranks) { return {.world_size = ranks, .role_size = ranks}; }

struct Candidate {
  NodeId id;
  const NodeInfo* info = nullptr;
  int64_t arrival = 0;           // the order in which they came
  std::optional<int> last_rank;  // its node rank in the attempt before
};

// Why the node cannot belong to this job, with the fix; empty if it can.
std::string ObjectionTo(const NodeInfo& node, const Quorum& quorum);

// At most `most` of the candidates, in the order of their node ranks. Those who took part before
// keep out newcomers. A --node-rank is honoured as far as the number of nodes allows; then come
// the rendezvous' host, the last node 0, and the rest by name.
std::vector<Candidate> LineUp(std::vector<Candidate> candidates, int most);
std::vector<Placement> PlacementsFor(const std::vector<Candidate>& lineup);
// An address, never a name that was not given, by which the whole line-up reaches node 0.
std::string AddressOfFirst(const std::vector<Candidate>& lineup);

// Of two jobs with one id that have both begun, the newer stops. The older is the one that was
// handed over, and a launcher too old to tell its job's age can only have that one.
inline bool MustYield(Duration own_age, std::optional<Duration> rivals_age) {
  return own_age <= rivals_age.value_or(Duration::max());
}
inline constexpr const char* kYieldedToOlderJob =
    "an older job with this --rdzv-id is still running, and was cut off when this one began; this "
    "one has stopped, and can join it if started again";

// "2 of 4 nodes have joined (node0, node2); missing: node ranks 1,3".
std::string DescribeAttendance(const std::vector<Candidate>& present, const Quorum& quorum);

}  // namespace rankrun
