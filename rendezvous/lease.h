#pragma once

#include <functional>

#include "rendezvous/transport.h"

namespace rankrun {

// A node's right to run ranks. It lasts from the moment at which the last answered heartbeat was
// *sent*, so it ends before the other side, which counts from its arrival, gives the node up. Each
// side reads only its own clock.
class Lease {
 public:
  Lease(EventLoop& loop, const RendezvousSpec& spec, Transport::Listener& listener,
        std::function<void()> on_expiry)
      : length_(spec.quorum.silence), listener_(listener), expiry_(loop, std::move(on_expiry)) {}

  void Renew(Instant sent_at) {
    until_ = sent_at + length_;
    expiry_.SetAt(*until_);
    listener_.OnLease(until_);
  }

  void Forget() {
    until_.reset();
    expiry_.Cancel();
  }

  // After a pause, old news may be read before the timer fires, and must not be acted on.
  bool has_run_out() const { return until_ && Clock::now() >= *until_; }

 private:
  Duration length_;
  Transport::Listener& listener_;
  Timer expiry_;
  std::optional<Instant> until_;
};

}  // namespace rankrun
