#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "host/lobby.h"
#include "host/net.h"
#include "rendezvous/builtin/link.h"
#include "rendezvous/meeting.h"

namespace rankrun {

// The chair's end of the built-in rendezvous, to which every other node of the job connects.
//
// Another job that shares the endpoint has a hub of its own, on another port, and only lists it
// here. Its nodes are sent on, so they lose nothing when this job ends.
class Hub {
 public:
  Hub(EventLoop& loop, const MeetingSpec& spec, Meeting::Listener& listener);
  ~Hub();

  // Tells this hub from another of the same job.
  const std::string& name() const { return name_; }
  NodeId own_id() const { return name_ + ".0"; }

  void Listen(Listeners listeners);
  void StopListening() { lobbies_.clear(); }

  void Publish(const Minutes& minutes);
  void Deliver(const NodeId& from, const std::optional<NodeId>& to, const Json& body);
  // Has `successor` open a hub, and sends all others there.
  void HandOver(const NodeId& successor);
  // Whether any node that has been sent a plan is still connected.
  bool has_followers() const;
  bool has_said_all() const { return minutes_.final; }

 private:
  struct Peer;
  struct Guest {
    NodeId peer;
    std::string host;  // empty: the one that reached this hub
    int port = 0;
  };

  void Admit(Fd connection, char first_byte);
  void OnMessage(const NodeId& id, const Json& message);
  void Greet(const NodeId& id, const Json& hello);
  void ListGuest(const NodeId& id, const Json& hello);
  void OnMemberMessage(const NodeId& id, const Json& message);
  void OnEnd(const NodeId& id, const Error& error);
  void OnSilence(const NodeId& id);
  void Drop(NodeId id, const Absence& absence = {});
  void TellOnce(const std::string& message);

  EventLoop& loop_;
  const MeetingSpec& spec_;
  Meeting::Listener& listener_;
  std::string name_;
  std::vector<std::unique_ptr<Lobby>> lobbies_;
  std::map<NodeId, std::unique_ptr<Peer>> peers_;
  std::map<int64_t, NodeId> strangers_;  // peers that have proved nothing, oldest first
  std::map<std::string, Guest> guests_;  // by job
  int64_t connections_ = 0;
  int members_ = 0;
  Minutes minutes_;
  std::optional<NodeId> successor_;
  std::set<std::string> told_of_;
};

}  // namespace rankrun
