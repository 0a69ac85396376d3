#include "rendezvous/builtin/hub_registration.h"

#include <algorithm>

#include "base/json_fields.h"

namespace rankrun {

HubRegistration::HubRegistration(EventLoop& loop, const RendezvousSpec& spec, Hub& hub,
                                 uint16_t hub_port, bool endpoint_is_here,
                                 std::function<void(bool)> on_rival)
    : loop_(loop),
      spec_(spec),
      hub_(hub),
      hub_port_(hub_port),
      endpoint_is_here_(endpoint_is_here),
      on_rival_(std::move(on_rival)),
      dialer_(loop),
      again_(loop, [this] { Try(); }) {
  again_.SetAfter(0s);
}

void HubRegistration::Try() {
  link_.reset();
  if (endpoint_is_here_) {
    Result<Listeners> endpoint = ListenFor("::", spec_.port, BusyPort::kIsExpected);
    if (endpoint) return hub_.Listen(std::move(*endpoint));
  }
  const std::optional<Address> rival = std::exchange(rival_, std::nullopt);
  dialer_.Dial(rival ? rival->host() : spec_.host, rival ? rival->port() : spec_.port,
               [this](Result<Fd> connection) {
                 if (!connection) return TryLater();
                 DetectSilence(connection->get(), spec_.quorum.silence);
                 link_.emplace(
                     loop_, std::move(*connection),
                     [this](const Json& answer) { OnAnswer(answer); },
                     [this](const Error& /*error*/) { TryLater(); });
                 link_->Send(hub_.ListingRequest(hub_port_));
                 again_.SetAfter(spec_.heartbeat_timeout);
               });
}

void HubRegistration::OnAnswer(const Json& answer) {
  again_.Cancel();
  const std::string outcome = answer["listing"].text().value_or("");
  if (outcome == "listed") {
    pause_ = 0s;
    return;
  }
  if (const Json& place = answer["move_to"]; !place.is_null()) {
    const auto host = Decoded<std::string>(place["host"]);
    rival_ = Address::Parse(host.empty() ? Address::PeerOf(link_->fd()).host() : host,
                            Decoded<uint16_t>(place["port"]));
  }
  const bool is_older = hub_.IsOutrankedBy(answer);
  link_.reset();
  // The endpoint may still list this hub by a link that has broken.
  if (outcome == "self" && !std::exchange(was_sent_on_, false)) return;
  was_sent_on_ = rival_.has_value();
  TryLater();
  if (outcome == "taken") Copy(on_rival_)(is_older);
}

void HubRegistration::TryLater() {
  again_.SetAfter(pause_);
  pause_ = std::clamp<Duration>(2 * pause_, 5ms, kLongestListingPause);
}

}  // namespace rankrun
