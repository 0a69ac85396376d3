#pragma once

#include <functional>
#include <optional>
#include <string>

#include "rendezvous/builtin/link.h"
#include "rendezvous/lease.h"

namespace rankrun {

// A node's connection to its job's hub: the handshake, the heartbeats, and the hub's plan updates.
class Spoke {
 public:
  // Each of them but the first is the last call, and may destroy the spoke.
  struct Endings {
    std::function<std::optional<int>()> offer_port;  // on which this node could take over
    std::function<void(const Error&)> broken;
    std::function<void(const std::string& host, uint16_t port)> moved;
    std::function<void()> job_unknown;
    std::function<void()> outranked;
    std::function<void(const PublishedPlan&)> take_over;
  };

  Spoke(EventLoop& loop, const RendezvousSpec& spec, Transport::Listener& listener, Fd connection,
        std::function<void()> on_joined, Endings endings);

  void Send(const Json& message);
  const std::string& hub_host() const { return hub_host_; }

 private:
  void OnMessage(const Json& message);
  void OnAnswerToHello(const Json& answer);
  void Ping();
  void Break(const Error& error);
  void OnSilence();

  const RendezvousSpec& spec_;
  Transport::Listener& listener_;
  std::function<void()> on_joined_;
  Endings endings_;
  Link link_;
  Lease lease_;
  Timer next_ping_;
  Timer no_greeting_;
  std::string nonce_;
  std::string hub_host_;
  std::optional<Instant> pinged_at_;  // of the one that is unanswered
  bool sealed_ = false;
  bool joined_ = false;
};

}  // namespace rankrun
