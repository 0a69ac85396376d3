#pragma once

#include <functional>
#include <optional>

#include "host/net/dialer.h"
#include "rendezvous/builtin/hub.h"

namespace rankrun {

inline constexpr Duration kLongestListingPause = 400ms;

// For a hub that is not known to be at the endpoint. Keeps it listed with whichever job's hub is,
// and moves it there when the endpoint falls free.
class HubRegistration {
 public:
  // `on_rival` hears that the endpoint leads to another hub of this same job, and whether
  // that one has proved to be the older.
  HubRegistration(EventLoop& loop, const RendezvousSpec& spec, Hub& hub, uint16_t hub_port,
                  bool endpoint_is_here, std::function<void(bool is_older)> on_rival);

 private:
  void Try();
  void OnAnswer(const Json& answer);
  void TryLater();

  EventLoop& loop_;
  const RendezvousSpec& spec_;
  Hub& hub_;
  uint16_t hub_port_;
  bool endpoint_is_here_;
  std::function<void(bool is_older)> on_rival_;
  Dialer dialer_;
  Timer again_;
  std::optional<Link> link_;
  Duration pause_{};
  bool was_sent_on_ = false;
  std::optional<Address> rival_;  // to be tried next, in place of the endpoint
};

}  // namespace rankrun
