#include "rendezvous/builtin/spoke.h"

#include "base/json_fields.h"
#include "base/random.h"
#include "base/text.h"
#include "host/net/net.h"

namespace rankrun {

Spoke::Spoke(EventLoop& loop, const RendezvousSpec& spec, Transport::Listener& listener,
             Fd connection, std::function<void()> on_joined, Endings endings)
    : spec_(spec),
      listener_(listener),
      on_joined_(std::move(on_joined)),
      endings_(std::move(endings)),
      link_(
          loop, std::move(connection), [this](const Json& message) { OnMessage(message); },
          [this](const Error& error) { lease_.has_run_out() ? OnSilence() : Break(error); }),
      lease_(loop, spec, listener, [this] { OnSilence(); }),
      next_ping_(loop, [this] { Ping(); }),
      no_greeting_(loop, [this] { Break({"it accepts connections but does not answer"}); }),
      nonce_(RandomName(32)) {
  link_.Send(Json::Object{{"job", spec.job}, {"nonce", nonce_}});
  no_greeting_.SetAfter(spec.heartbeat_timeout);
}

void Spoke::Send(const Json& message) {
  if (joined_) link_.Send(message);
}

void Spoke::OnMessage(const Json& message) {
  if (lease_.has_run_out()) return OnSilence();
  if (const Json& place = message["move_to"]; !place.is_null()) {
    const std::string host = place["host"].text().value_or("");
    return std::exchange(endings_.moved, {})(
        host.empty() ? Address::PeerOf(link_.fd()).host() : host, Decoded<uint16_t>(place["port"]));
  }
  if (!sealed_) return OnAnswerToHello(message);
  if (!message["outranked"].is_null()) return std::exchange(endings_.outranked, {})();
  if (!message["offer_port"].is_null())
    return Send(Json::Object{{"hosting", endings_.offer_port()}});
  if (!message["take_over"].is_null()) {
    return std::exchange(endings_.take_over, {})(PublishedPlanFromJson(message["take_over"]));
  }
  if (!message["pong"].is_null() && pinged_at_) {
    next_ping_.SetAt(*pinged_at_ + spec_.heartbeat());
    lease_.Renew(*std::exchange(pinged_at_, std::nullopt));
    if (std::exchange(joined_, true)) return;
    no_greeting_.Cancel();
    on_joined_();
    listener_.OnJoined({.address = Address::LocalOf(link_.fd()).host(),
                        .reached = Address::PeerOf(link_.fd()).host()});
  } else if (!message["plan"].is_null()) {
    listener_.OnPlanUpdate(message["plan"], message["standing"]);
  } else if (!message["mail"].is_null()) {
    listener_.OnMail(message["from"].text().value_or(""), message["mail"]);
  }
}

void Spoke::OnAnswerToHello(const Json& answer) {
  if (const auto refusal = answer["refusal"].text()) return Break({Printable(*refusal), EACCES});
  const std::optional<std::string> nonce = answer["nonce"].text();
  if (!nonce) return std::exchange(endings_.job_unknown, {})();
  hub_host_ = answer["host"].text().value_or("");
  link_.codec().Seal(spec_.token, nonce_ + *nonce, false);
  sealed_ = true;
  Ping();
}

void Spoke::Ping() {
  pinged_at_ = Clock::now();
  link_.Send(Json::Object{{"ping", true}, {"lease", Encode(spec_.quorum.silence)}});
}

void Spoke::OnSilence() {
  Break(Fail("the rendezvous on {} did not answer for {}", Printable(hub_host_),
             FormatDuration(spec_.quorum.silence)));
}

void Spoke::Break(const Error& error) {
  if (endings_.broken) std::exchange(endings_.broken, {})(error);
}

}  // namespace rankrun
