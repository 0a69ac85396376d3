#include "rendezvous/builtin/hub.h"

#include <algorithm>

#include "base/json_fields.h"
#include "base/random.h"
#include "base/sha256.h"
#include "base/text.h"
#include "rendezvous/store/store_protocol.h"

namespace rankrun {
namespace {

constexpr Duration kTimeToGreet = 10s;
constexpr Duration kTimeToTakeOver = 2s;
constexpr size_t kMostGuests = 256;
constexpr size_t kMostComplaints = 16;
constexpr int kMostSpares = 1024;
// For a SIGKILL to take effect, and for two clocks to run at slightly different rates.
constexpr Duration kMarginAfterClose = 200ms;
constexpr Duration kMarginAfterSilence = 1s;

// In the order in which a member goes through them.
enum class Stage { kNew, kChallenged, kMember, kGuest, kSentAway };

Json MoveTo(const std::string& host, int port) {
  return Json::Object{{"move_to", Json::Object{{"host", host}, {"port", port}}}};
}

}  // namespace

struct Hub::Peer {
  Peer(Hub& hub, const NodeId& id, Fd connection)
      : address(Address::PeerOf(connection.get())),
        link(
            hub.loop_, std::move(connection),
            [&hub, id](const Json& message) { hub.OnMessage(id, message); },
            [&hub, id](const Error& error) { hub.OnEnd(id, error); }),
        silence(hub.loop_, [&hub, id] { hub.OnSilence(id); }) {}

  // How others reach its machine. Empty if that is this one.
  std::string host_for_others() const {
    return BelongsToThisMachine(address) ? "" : address.host();
  }

  Address address;
  Link link;
  Timer silence;
  int64_t number = 0;
  Stage stage = Stage::kNew;
  Duration lease{};  // how long after a heartbeat it lets its ranks run
  Instant heard_at;
  std::optional<Json> status;  // as last sent
};

Hub::Hub(EventLoop& loop, const RendezvousSpec& spec, Transport::Listener& listener,
         Handlers handlers)
    : loop_(loop),
      spec_(spec),
      listener_(listener),
      name_(RandomName(8)),
      handlers_(std::move(handlers)),
      successor_overdue_(loop, [this] {
        successors_.erase(successors_.begin());
        AskNextSuccessor();
      }) {}

Hub::~Hub() = default;

void Hub::Listen(Listeners listeners) {
  lobbies_.push_back(std::make_unique<Acceptor>(
      loop_, std::move(listeners.sockets),
      [this](Fd connection, char first_byte) { Admit(std::move(connection), first_byte); },
      [this](const Error& error) {
        WarnOnce(fmt::format("the rendezvous {}; raise ulimit -Hn", error.message));
      }));
}

void Hub::Admit(Fd connection, char first_byte) {
  if (first_byte != kLauncherMagic[0]) {
    if (listener_.OnStranger(connection)) return;
    char start[5] = {};
    recv(connection.get(), start, sizeof start, 0);
    const std::string_view bytes(start, sizeof start);
    // PyTorch's handshake or, before 2.2, the ADD to "init/" that it starts with.
    if (bytes != kStoreHandshake && bytes != std::string_view("\3\5\0\0\0", 5)) {
      return;
    }
    const std::string host = Address::PeerOf(connection.get()).host();
    return WarnOnce(
        fmt::format("refused {}, which speaks PyTorch's own protocol as torchrun "
                    "does; the two cannot be mixed, so run rankrun on every node",
                    host));
  }
  if (strangers_.size() >= Acceptor::MostStrangers()) Drop(strangers_.begin()->second);
  const NodeId id = fmt::format("{}.{}", name_, ++connections_);
  Peer& peer = *(peers_[id] = std::make_unique<Peer>(*this, id, std::move(connection)));
  strangers_[peer.number = connections_] = id;
  peer.silence.SetAfter(kTimeToGreet);
}

void Hub::OnMessage(const NodeId& id, const Json& message) {
  Peer& peer = *peers_.at(id);
  if (peer.stage == Stage::kNew) return Greet(id, message);
  if (peer.stage == Stage::kChallenged) {  // its seal has been checked
    if (members_ >= spec_.quorum.max + kMostSpares) return Drop(id);
    peer.stage = Stage::kMember;
    peer.lease = std::max<Duration>(Decoded<Duration>(message["lease"]), 100ms);
    strangers_.erase(peer.number);
    ++members_;
  }
  if (peer.stage == Stage::kMember) OnMemberMessage(id, message);
}

void Hub::Greet(const NodeId& id, const Json& hello) {
  Peer& peer = *peers_.at(id);
  peer.stage = Stage::kSentAway;  // unless it is taken below
  const std::string job = hello["job"].text().value_or("");
  if (!hello["hub"].is_null()) return ListGuest(id, hello);
  if (job == spec_.job && superseded_ && !guests_.contains(job)) return Drop(id);  // it is moving
  if (job == spec_.job && !superseded_) {
    const std::string nonce = RandomName(32);
    peer.link.Send(Json::Object{{"nonce", nonce}, {"host", HostName()}});
    peer.link.codec().Seal(spec_.token, hello["nonce"].text().value_or("") + nonce, true);
    peer.stage = Stage::kChallenged;
  } else if (const auto guest = guests_.find(job); guest != guests_.end()) {
    peer.link.Send(MoveTo(guest->second.host, guest->second.port));
  } else if (spec_.backend == Backend::kStatic) {
    peer.link.Send(Json::Object{{"refusal",
                                 "it is the node 0 of a job with another --rdzv-id; "
                                 "give every node the same id, and each job its own port"}});
  } else {
    peer.link.Send(Json::Object{{"unknown", true}});
  }
}

void Hub::ListGuest(const NodeId& id, const Json& hello) {
  Peer& peer = *peers_.at(id);
  const std::string job = hello["job"].text().value_or("");
  if (hello["hub"] == Json(name_)) return peer.link.Send(Json::Object{{"listing", "self"}});
  const int port = Decoded<int>(hello["port"]);
  const bool is_senior =
      job == spec_.job && SameSecret(hello["begun"].text().value_or(""),
                                     ProofOfSeniority(hello["hub"].text().value_or(""), port));
  if (const auto listed = guests_.find(job); listed != guests_.end()) {  // the two must settle it
    Json answer = MoveTo(listed->second.host, listed->second.port);
    answer.Set("listing", "taken");
    return peer.link.Send(answer);
  }
  if ((job == spec_.job && !is_senior) || spec_.backend == Backend::kStatic) {
    return peer.link.Send(Json::Object{{"listing", "taken"}});
  }
  if (is_senior && begun_at_) return MeetRival(peer, hello);
  if (guests_.size() >= kMostGuests) return Drop(id);
  guests_[job] = {id, peer.host_for_others(), port};
  peer.stage = Stage::kGuest;
  peer.silence.Cancel();
  strangers_.erase(peer.number);
  DetectSilence(peer.link.fd(), spec_.quorum.silence);
  peer.link.Send(Json::Object{{"listing", "listed"}});
  if (!is_senior || std::exchange(superseded_, true)) return;
  SendMembersTo(peer.host_for_others(), port);
  handlers_.superseded(peer.address.host(), port);
}

void Hub::MeetRival(Peer& rival, const Json& hello) {
  if (MustYield(Clock::now() - *begun_at_, Decoded<std::optional<Duration>>(hello["age"]))) {
    rival.link.Send(Json::Object{{"listing", "yielding"}});
    return handlers_.outranked();
  }
  rival.link.Send(Json::Object{{"listing", "taken"},
                               {"older", ProofOfDefeat(hello["hub"].text().value_or(""))}});
}

std::string Hub::ProofOfDefeat(const std::string& hub) const {
  return ToHex(HmacSha256(spec_.token, fmt::format("outranks {} {}", hub, spec_.job)));
}

bool Hub::IsOutrankedBy(const Json& answer) const {
  return SameSecret(answer["older"].text().value_or(""), ProofOfDefeat(name_));
}

void Hub::Dissolve() {
  StopListening();
  for (const auto& [id, peer] : peers_) {
    if (peer->stage == Stage::kMember) peer->link.Send(Json::Object{{"outranked", true}});
  }
}

std::string Hub::ProofOfSeniority(const std::string& hub, int port) const {
  return ToHex(HmacSha256(spec_.token, fmt::format("begun {} {} {}", hub, port, spec_.job)));
}

Json Hub::ListingRequest(uint16_t port) const {
  return Json::Object{{"job", spec_.job},
                      {"hub", name_},
                      {"port", port},
                      {"begun", begun_at_ ? ProofOfSeniority(name_, port) : ""},
                      {"age", Encode(Clock::now() - begun_at_.value_or(Clock::now()))}};
}

void Hub::SendMembersTo(const std::string& host, int port) {
  for (const auto& [id, peer] : peers_) {
    if (peer->stage == Stage::kMember) peer->link.Send(MoveTo(host, port));
  }
}

void Hub::OnMemberMessage(const NodeId& id, const Json& message) {
  Peer& peer = *peers_.at(id);
  peer.heard_at = Clock::now();
  peer.silence.SetAfter(peer.lease);
  if (!message["ping"].is_null()) peer.link.Send(Json::Object{{"pong", message["ping"]}});
  if (!message["state"].is_null()) listener_.OnState(id, message["state"]);
  if (!message["mail"].is_null()) Deliver(id, message["to"].text(), message["mail"]);
  // A successor starts only on this message, so that one that answers late makes no second hub.
  if (!message["hosting"].is_null() && !successors_.empty() && id == successors_[0]) {
    successors_.clear();
    successor_overdue_.Cancel();
    successor_ = Address::Parse(peer.address.host(), Decoded<uint16_t>(message["hosting"]));
    published_.age = Clock::now() - begun_at_.value_or(Clock::now());
    peer.link.Send(Json::Object{{"take_over", ToJson(published_)}});
    SendMembersTo(peer.host_for_others(), Decoded<int>(message["hosting"]));
  }
}

void Hub::OnEnd(const NodeId& id, const Error& error) {
  Peer& peer = *peers_.at(id);
  if (peer.stage == Stage::kMember) {
    if (Clock::now() >= peer.heard_at + peer.lease) return OnSilence(id);
    if (error.number == ESHUTDOWN) return Drop(id, {"its launcher died", 0s, kMarginAfterClose});
    // Something in between may have reset the connection, without the node's knowing.
    return Drop(
        id, {error.message, 0s, peer.heard_at + peer.lease + kMarginAfterSilence - Clock::now()});
  }
  if (error.number == EACCES || error.number == EPROTONOSUPPORT) {
    // It learns of the mismatch from the version or seal of any frame. A true seal would let it
    // guess tokens at leisure.
    if (peer.stage == Stage::kChallenged) peer.link.codec().Seal(RandomName(32), "", true);
    peer.link.Send(Json::Object());
    const std::string host = peer.address.host();
    WarnOnce(fmt::format("refused a launcher at {}: {}", host, error.message));
  }
  Drop(id);
}

void Hub::OnSilence(const NodeId& id) {
  const Peer& peer = *peers_.at(id);
  const bool stood_still = Clock::now() > peer.heard_at + peer.lease + kMarginAfterSilence;
  Drop(id, {stood_still ? "the rendezvous' own launcher stood still, and missed its heartbeats"
                        : "nothing was heard from it for " + FormatDuration(peer.lease),
            peer.lease, kMarginAfterSilence});
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the caller's id may go with the peer
void Hub::Drop(NodeId id, const NodeLoss& loss) {
  const std::unique_ptr<Peer> peer = std::move(peers_.extract(id).mapped());
  strangers_.erase(peer->number);
  if (peer->stage == Stage::kGuest) {
    std::erase_if(guests_, [&](const auto& guest) { return guest.second.peer == id; });
  }
  if (peer->stage != Stage::kMember) return;
  --members_;
  listener_.OnNodeLost(id, loss);
}

void Hub::Publish(const PublishedPlan& published) {
  const bool plan_changed = published.plan != published_.plan;
  published_ = published;
  if (published.final) StopListening();  // the next run's nodes must wait for their own hub
  const std::string plan = published.plan.Compact();
  for (const auto& [id, status] : published.statuses) {
    const auto found = peers_.find(id);
    if (found == peers_.end() || (!plan_changed && found->second->status == status)) continue;
    found->second->status = status;
    found->second->link.SendText(
        fmt::format(R"({{"plan":{},"standing":{}}})", plan, status.Compact()));
  }
}

bool Hub::has_followers() const {
  return std::ranges::any_of(peers_,
                             [](const auto& entry) { return entry.second->status.has_value(); });
}

void Hub::Deliver(const NodeId& from, const std::optional<NodeId>& to, const Json& body) {
  const std::string text = Json(Json::Object{{"from", from}, {"mail", body}}).Compact();
  const auto send = [&](const auto& entry) {
    if (entry.second->stage == Stage::kMember && entry.first != from) {
      entry.second->link.SendText(text);
    }
  };
  if (!to) {
    std::ranges::for_each(peers_, send);
  } else if (const auto found = peers_.find(*to); found != peers_.end()) {
    send(*found);
  }
  if (from != own_id() && to.value_or(own_id()) == own_id()) listener_.OnMail(from, body);
}

void Hub::HandOver(std::vector<NodeId> successors) {
  StopListening();
  successors_ = std::move(successors);
  AskNextSuccessor();
}

void Hub::AskNextSuccessor() {
  std::erase_if(successors_, [&](const NodeId& id) { return !peers_.contains(id); });
  if (successors_.empty()) return;
  peers_.at(successors_[0])->link.Send(Json::Object{{"offer_port", true}});
  successor_overdue_.SetAfter(kTimeToTakeOver);
}

void Hub::WarnOnce(const std::string& message) {
  if (told_of_.size() < kMostComplaints && told_of_.insert(message).second) {
    listener_.OnNotice(message);
  }
}

}  // namespace rankrun
