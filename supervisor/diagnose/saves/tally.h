#pragma once

#include <map>
#include <optional>

#include "supervisor/model/plan.h"

namespace rankrun {

// Makes the job's saves of those of its nodes. One is whole when as many nodes have written their
// part as last time, and every node has trained since it heard of that.
class SaveTally {
 public:
  using Nodes = std::map<NodeId, const NodeState*>;

  void BeginRound();
  // `nodes` are those that take part in this round. Returns when to call it again.
  std::optional<Instant> Update(const Nodes& nodes, bool has_lost_node, Plan& plan, Instant now);

 private:
  // Those that no save of the job has yet.
  struct Parts {
    const Saves* largest = nullptr;
    int saves = 0;
    int writers = 0;
    bool are_level = true;  // each writer has as many
    bool has_overwritten = false;
  };

  Parts NewParts(const Nodes& nodes);

  std::map<NodeId, Saves> counted_;
  int writers_ = 0;  // of the last save
  Bytes largest_part_ = 0;
  std::optional<Instant> partial_since_;
  // When the nodes last told of a new part, and how many that made.
  Instant part_told_at_;
  int parts_told_ = 0;
  std::string saving_;  // when no node had been lost
};

}  // namespace rankrun
