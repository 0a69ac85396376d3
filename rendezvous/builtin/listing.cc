#include "rendezvous/builtin/listing.h"

#include <algorithm>

namespace rankrun {

Listing::Listing(EventLoop& loop, const MeetingSpec& spec, Hub& hub, uint16_t hub_port,
                 bool endpoint_is_here, std::function<void()> on_rival)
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

void Listing::Try() {
  link_.reset();
  if (endpoint_is_here_) {
    Result<Listeners> endpoint = ListenFor("::", spec_.port, BusyPort::kIsExpected);
    if (endpoint) return hub_.Listen(std::move(*endpoint));
  }
  dialer_.Dial(spec_.host, spec_.port, [this](Result<Fd> connection) {
    if (!connection) return TryLater();
    DetectSilence(connection->get(), spec_.quorum.silence);
    link_.emplace(
        loop_, std::move(*connection), [this](const Json& answer) { OnAnswer(answer); },
        [this](const Error& /*error*/) { TryLater(); });
    link_->Send(hub_.ListingRequest(hub_port_));
    again_.SetAfter(spec_.heartbeat_timeout);
  });
}

void Listing::OnAnswer(const Json& answer) {
  again_.Cancel();
  const std::string outcome = answer["listing"].text().value_or("");
  if (outcome == "listed") {
    pause_ = 0s;
    return;
  }
  link_.reset();
  if (outcome == "self") return;
  TryLater();
  Copy(on_rival_)();
}

void Listing::TryLater() {
  again_.SetAfter(pause_);
  pause_ = std::clamp<Duration>(2 * pause_, 5ms, kLongestListingPause);
}

}  // namespace rankrun
