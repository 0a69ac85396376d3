#pragma once

// How a job's launchers reach each other. Every node posts its state; one of them, the chair, hears
// all states and publishes the plan. What those say is not known here.

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/event_loop.h"
#include "base/fd.h"
#include "base/json.h"
#include "host/tls.h"
#include "rendezvous/membership.h"

namespace rankrun {

// Of everything that launchers tell each other. Unknown fields are ignored, so it changes only
// when the meaning of a known one does.
inline constexpr int kProtocolVersion = 1;

enum class Backend { kNone, kStatic, kC10d, kFile, kEtcd };

struct MeetingSpec {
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

// What the chair has decided: for all, and for each node that it knows.
struct Minutes {
  Json plan;
  std::map<NodeId, Json> standings;
  bool final = false;
  Duration age{};  // of the job, at a handover
};

Json ToJson(const Minutes& minutes);
Minutes MinutesFromJson(const Json& json);

// The chair's view of a node's going.
struct Absence {
  std::string why;
  Duration silent_for{};      // it may have been gone for this long
  Duration harmless_after{};  // its ranks may run for this much longer
};

// A node's view of its own.
struct Severance {
  std::string why;
  std::string chair_host;  // if it is the chair that has gone, and with it the job
};

class Meeting {
 public:
  // Called from the loop, never from inside a method of the meeting.
  class Listener {
   public:
    virtual ~Listener() = default;

    // This node is in. Nothing that it posted before was heard.
    virtual void OnJoined(const Location& location) = 0;
    virtual void OnWord(const Json& plan, const Json& standing) = 0;
    // Its ranks may run until then, and must be dead afterwards unless this is called again.
    virtual void OnLease(std::optional<Instant> until) = 0;
    // It is out, and no longer the chair, until Rejoin.
    virtual void OnSevered(const Severance& severance) = 0;
    // The same before the job has begun, when the meeting tries again by itself.
    virtual void OnStartingOver() = 0;
    virtual void OnFailed(const Error& error) = 0;
    virtual void OnMail(const NodeId& from, const Json& body) = 0;
    virtual void OnNotice(const std::string& message) = 0;
    // A connection to the endpoint that is not a launcher's. Returns whether it was wanted.
    virtual bool OnStranger(Fd& connection) = 0;

    // This node is the chair from now on, and goes on from these minutes.
    virtual void OnChair(const Minutes& minutes) = 0;
    virtual void OnState(const NodeId& node, const Json& state) = 0;
    virtual void OnAbsent(const NodeId& node, const Absence& absence) = 0;
  };

  static std::unique_ptr<Meeting> Open(EventLoop& loop, const MeetingSpec& spec,
                                       Listener& listener);
  virtual ~Meeting() = default;

  virtual void Post(const Json& state) = 0;
  virtual void Publish(const Minutes& minutes) = 0;
  // May be lost. Without `to` it goes to every other node.
  virtual void Mail(const std::optional<NodeId>& to, const Json& body) = 0;
  // From now on, losing the meeting is losing the job.
  virtual void NoteJobBegun() = 0;
  virtual void Rejoin() = 0;
  // Lets rank 0 have the endpoint's port, or takes it back.
  virtual void LendPort(bool /*lent*/) {}
  // Leaves, in bounded time. A chair first sees its last minutes delivered, or passes the chair on.
  virtual void Close(const std::vector<NodeId>& successors, std::function<void()> then) = 0;
};

}  // namespace rankrun
