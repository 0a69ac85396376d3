#pragma once

// How a job's launchers reach each other. Every node posts its state; one of them, the coordinator,
// hears all states and publishes the plan. What those say is not known here.

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/event_loop.h"
#include "base/fd.h"
#include "base/json.h"
#include "host/net/tls.h"
#include "rendezvous/membership.h"

namespace rankrun {

// Of everything that launchers tell each other. Unknown fields are ignored, so it changes only
// when the meaning of a known one does.
inline constexpr int kProtocolVersion = 2;

enum class Backend { kNone, kStatic, kC10d, kFile, kEtcd };

struct RendezvousSpec {
  Backend backend = Backend::kNone;  // none: the job is this node alone
  std::string host;                  // the endpoint's; with kFile, the path
  uint16_t port = 0;
  std::string job;
  std::string token;
  Quorum quorum;
  std::optional<int> node_rank;
  std::optional<bool> is_host;
  std::string local_address;
  Duration reach_timeout = 10min;
  Duration heartbeat_interval = 5s;
  Duration heartbeat_timeout = 5s;
  Duration close_timeout = 30s;
  std::string etcd_prefix = "/torchelastic/p2p";
  std::shared_ptr<TlsClient::Context> tls;
  std::vector<std::string> state_folders;  // for the note that a c10d host leaves at a handover

  // Often enough that one lost heartbeat loses no node.
  Duration heartbeat() const { return std::min(heartbeat_interval, quorum.silence / 3); }
};

// What the coordinator has decided: for all, and for each node that it knows.
struct PublishedPlan {
  Json plan;
  std::map<NodeId, Json> statuses;
  bool final = false;
  Duration age{};  // of the job, at a handover
};

Json ToJson(const PublishedPlan& published);
PublishedPlan PublishedPlanFromJson(const Json& json);

// The coordinator's view of a node's going.
struct NodeLoss {
  std::string why;
  Duration silent_for{};      // it may have been gone for this long
  Duration harmless_after{};  // its ranks may run for this much longer
};

// A node's view of its own.
struct Disconnect {
  std::string why;
  std::string coordinator_host;  // if it is the coordinator that has gone, and with it the job
};

class Transport {
 public:
  // Called from the loop, never from inside a method of the transport.
  class Listener {
   public:
    virtual ~Listener() = default;

    // This node is in. Nothing that it posted before was heard.
    virtual void OnJoined(const Location& location) = 0;
    virtual void OnPlanUpdate(const Json& plan, const Json& status) = 0;
    // Its ranks may run until then, and must be dead afterwards unless this is called again.
    virtual void OnLease(std::optional<Instant> until) = 0;
    // It is out, and no longer the coordinator, until Rejoin.
    virtual void OnDisconnected(const Disconnect& disconnect) = 0;
    // The same before the job has begun, when the transport tries again by itself.
    virtual void OnStartingOver() = 0;
    virtual void OnFailed(const Error& error) = 0;
    virtual void OnMail(const NodeId& from, const Json& body) = 0;
    virtual void OnNotice(const std::string& message) = 0;
    // A connection to the endpoint that is not a launcher's. Returns whether it was wanted.
    virtual bool OnStranger(Fd& connection) = 0;

    // This node is the coordinator from now on, and goes on from this plan.
    virtual void OnBecameCoordinator(const PublishedPlan& published) = 0;
    virtual void OnState(const NodeId& node, const Json& state) = 0;
    virtual void OnNodeLost(const NodeId& node, const NodeLoss& loss) = 0;
  };

  static std::unique_ptr<Transport> Open(EventLoop& loop, const RendezvousSpec& spec,
                                         Listener& listener);
  virtual ~Transport() = default;

  virtual void Post(const Json& state) = 0;
  virtual void Publish(const PublishedPlan& published) = 0;
  // May be lost. Without `to` it goes to every other node.
  virtual void Mail(const std::optional<NodeId>& to, const Json& body) = 0;
  // From now on, losing the rendezvous is losing the job.
  virtual void NoteJobBegun() = 0;
  virtual void Rejoin() = 0;
  // Lets rank 0 have the endpoint's port, or takes it back.
  virtual void LendPort(bool /*lent*/) {}
  // Leaves, in bounded time. A coordinator first sees its last plan delivered, or hands over.
  virtual void Close(const std::vector<NodeId>& successors, std::function<void()> then) = 0;
};

}  // namespace rankrun
