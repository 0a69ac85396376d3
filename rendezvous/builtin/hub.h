#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "host/net/acceptor.h"
#include "host/net/net.h"
#include "rendezvous/builtin/link.h"
#include "rendezvous/transport.h"

namespace rankrun {

// The coordinator's end of the built-in rendezvous, to which every other node of the job connects.
//
// Another job that shares the endpoint has a hub of its own, on another port, and only lists it
// here. Its nodes are sent on, so they lose nothing when this job ends.
class Hub {
 public:
  // Each tells of a hub that this job was handed to while this one's host was away.
  struct Handlers {
    // Before this job has begun. All of its nodes are sent there from then on.
    std::function<void(const std::string& host, uint16_t port)> superseded;
    // After, when this job must stop.
    std::function<void()> outranked;
  };

  Hub(EventLoop& loop, const RendezvousSpec& spec, Transport::Listener& listener,
      Handlers handlers);
  ~Hub();

  // What it says to the endpoint's hub, to be listed there.
  Json ListingRequest(uint16_t port) const;
  // Whether the answer to that proves that an older job with this id runs.
  bool IsOutrankedBy(const Json& answer) const;
  // Tells every node that the job must stop for that reason.
  void Dissolve();
  void NoteJobBegun(Instant when) { begun_at_ = when; }
  // Once a handover has succeeded.
  const std::optional<Address>& successor() const { return successor_; }
  NodeId own_id() const { return name_ + ".0"; }

  void Listen(Listeners listeners);
  void StopListening() { lobbies_.clear(); }

  void Publish(const PublishedPlan& published);
  void Deliver(const NodeId& from, const std::optional<NodeId>& to, const Json& body);
  // Has the first of these that answers open a hub, and sends all others there.
  void HandOver(std::vector<NodeId> successors);
  // Whether any node that has been sent a plan is still connected.
  bool has_followers() const;
  bool has_said_all() const { return published_.final; }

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
  void MeetRival(Peer& rival, const Json& hello);
  std::string ProofOfDefeat(const std::string& hub) const;
  std::string ProofOfSeniority(const std::string& hub, int port) const;
  void SendMembersTo(const std::string& host, int port);
  void AskNextSuccessor();
  void OnMemberMessage(const NodeId& id, const Json& message);
  void OnEnd(const NodeId& id, const Error& error);
  void OnSilence(const NodeId& id);
  void Drop(NodeId id, const NodeLoss& loss = {});
  void WarnOnce(const std::string& message);

  EventLoop& loop_;
  const RendezvousSpec& spec_;
  Transport::Listener& listener_;
  std::string name_;  // tells it from another hub of the same job
  std::vector<std::unique_ptr<Acceptor>> lobbies_;
  std::map<NodeId, std::unique_ptr<Peer>> peers_;
  std::map<int64_t, NodeId> strangers_;  // peers that have proved nothing, oldest first
  std::map<std::string, Guest> guests_;  // by job
  int64_t connections_ = 0;
  int members_ = 0;
  PublishedPlan published_;
  Handlers handlers_;
  std::optional<Instant> begun_at_;
  std::optional<Address> successor_;
  bool superseded_ = false;
  std::vector<NodeId> successors_;  // the first is being asked
  Timer successor_overdue_;
  std::set<std::string> told_of_;
};

}  // namespace rankrun
