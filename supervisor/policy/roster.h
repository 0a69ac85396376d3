#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "supervisor/model/plan.h"

namespace rankrun {

// The coordinator's list of nodes: what each last said, and where it stands. Pure.
class Roster {
 public:
  struct Entry {
    NodeStatus status;
    std::optional<NodeState> state;  // none once it has gone
    int64_t arrival = 0;
    Instant arrived_at;
    bool admitted = false;
    std::string loss = "it no longer keeps its place at the rendezvous";
    Instant last_known_at;

    bool is_placed() const { return status.placement && !status.has_left; }
    bool available() const {
      return admitted && state && !state->leaving && !status.has_left && status.exclusion.empty();
    }
  };

  Roster(const Quorum& quorum, const NodeStatuses& inherited);

  void NoteState(const NodeId& id, NodeState state, Instant now);
  void Lose(const NodeId& id, std::string why, Instant last_known_at);
  // Admits or refuses newcomers. In a static job that has begun, one whose node rank is taken may
  // be that node's replacement, and waits until the old one is due to be lost. Returns when that
  // is.
  std::optional<Instant> Review(bool job_has_begun, Instant now);
  // A launcher that is started again on a bad node stays out too.
  void ApplyExclusions(const std::vector<BadNode>& exclusions);
  void AppointSpeaker();
  // Forgets nodes that have gone and of which nothing is expected.
  void Prune();

  std::vector<Candidate> Candidates() const;
  int CountAvailable() const;
  // Returns the address of node 0, and the host name that may stand for it.
  std::pair<std::string, std::string> AssignPlacements();
  NodeStatuses statuses() const;

  std::map<NodeId, Entry>& entries() { return entries_; }
  const std::map<NodeId, Entry>& entries() const { return entries_; }

 private:
  Quorum quorum_;
  std::map<NodeId, Entry> entries_;
  int64_t arrivals_ = 0;
};

}  // namespace rankrun
