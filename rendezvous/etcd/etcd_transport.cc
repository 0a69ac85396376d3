#include "rendezvous/etcd/etcd_transport.h"

#include <algorithm>

#include "base/random.h"
#include "base/sha256.h"
#include "base/text.h"
#include "rendezvous/etcd/etcd_session.h"
#include "rendezvous/etcd/long_mail.h"
#include "rendezvous/retry_loop.h"

namespace rankrun {
namespace {

constexpr const char* kEnded = "ended";
constexpr int kMailboxes = 16;
constexpr Duration kPatienceWhenLeaving = 2s;

class EtcdTransport : public Transport {
 public:
  EtcdTransport(EventLoop& loop, const RendezvousSpec& spec, Listener& listener)
      : loop_(loop),
        spec_(spec),
        listener_(listener),
        server_{.host = spec.host,
                .port = spec.port,
                .patience = std::min(spec.heartbeat_timeout, spec.quorum.silence / 2)},
        retry_(
            loop, spec, listener, [this] { Connect(); }, [this] { session_.reset(); }),
        closing_(loop),
        out_of_time_(loop, [this] { Left(); }) {
    retry_.Begin(spec.reach_timeout);
  }

  void Post(const Json& state) override { Put(stay_.id + "/state", state); }

  void Publish(const PublishedPlan& published) override {
    if (!stay_.is_coordinator) return;
    Put(stay_.id + "/minutes", ToJson(published));
    if (published.final)
      Put(kEnded, ToJson(published), spec_.quorum.join_timeout + spec_.quorum.silence);
  }

  void Mail(const std::optional<NodeId>& to, const Json& body) override {
    const int64_t letter = stay_.letters++;
    const std::string text = body.Compact();
    if (text.size() <= kLongestWholeMail)
      return Put(fmt::format("{}/mail.{}", stay_.id, letter % kMailboxes),
                 Json::Object{{"to", to}, {"body", body}});
    if (text.size() > kLongestMail) {
      return listener_.OnNotice(fmt::format(
          "{} of stacks or status were not sent to the other nodes, as etcd is given at most {}",
          FormatSize(std::ssize(text)), FormatSize(kLongestMail)));
    }
    int number = 0;
    for (const Json& part : SplitMail(letter, text))
      Put(fmt::format("{}/part.{}", stay_.id, number++), Json::Object{{"to", to}, {"part", part}});
  }

  void NoteJobBegun() override { job_has_begun_ = true; }

  void Rejoin() override { retry_.Begin(spec_.quorum.join_timeout); }

  // The next coordinator takes over by itself. After the last plan there must be none, until the
  // nodes that they are for have gone.
  void Close(const std::vector<NodeId>& /*successors*/, std::function<void()> then) override {
    retry_.End();
    on_closed_ = std::move(then);
    if (!session_ || !stay_.granted) return out_of_time_.SetAfter(0s);
    const bool lingers = stay_.is_coordinator && stay_.published.final;
    closing_.Await(
        [this, lingers,
         give_up_at = Clock::now() + (lingers ? spec_.close_timeout : kPatienceWhenLeaving)] {
          return !session_ || Clock::now() > give_up_at ||
                 (session_->has_written_all() && !(lingers && HasFollowers()));
        },
        [this] {
          out_of_time_.SetAfter(session_ ? kPatienceWhenLeaving : 0s);
          if (session_) session_->Revoke([this] { out_of_time_.SetAfter(0s); });
        });
  }

 private:
  struct Node {
    int64_t created = 0;
    Result<Json> state = Json();
  };

  // All that is forgotten when a session ends.
  struct Stay {
    NodeId id = RandomName(12);
    bool granted = false;
    bool is_in = false;
    bool is_coordinator = false;
    int64_t letters = 0;
    std::map<NodeId, Node> nodes;
    std::map<NodeId, MailParts> long_mail;
    PublishedPlan published;
    int64_t plan_revision = 0;
    bool plan_is_new = false;
  };

  std::string SealOf(const std::string& key, std::string_view text) const {
    return ToHex(HmacSha256(spec_.token, fmt::format("{}\n{}\n{}", spec_.job, key, text)));
  }

  // A value is "VERSION SEAL JSON".
  void Put(const std::string& key, const Json& json, std::optional<Duration> lifetime = {}) {
    if (!session_ || !stay_.granted) return;
    const std::string text = json.Compact();
    session_->Put(key, fmt::format("{} {} {}", kProtocolVersion, SealOf(key, text), text),
                  lifetime);
  }

  Result<Json> Unseal(const std::string& key, std::string_view value) const {
    const std::string version = fmt::format("{} ", kProtocolVersion);
    const size_t seal_end = value.find(' ', version.size());
    if (!value.starts_with(version) || seal_end == std::string_view::npos) {
      return Fail("its rankrun speaks another protocol; install the same release on every node");
    }
    const std::string_view text = value.substr(seal_end + 1);
    if (!SameSecret(value.substr(version.size(), seal_end - version.size()), SealOf(key, text))) {
      return Fail("the two sides differ in RANKRUN_TOKEN; set the same one on every node");
    }
    return Json::Parse(text);
  }

  void Connect() {
    server_.tls = spec_.tls;
    stay_ = {};
    EtcdSession::Handlers handlers;
    handlers.on_granted = [this] {
      stay_.granted = true;
      listener_.OnJoined(server_.location);
    };
    handlers.on_change = [this](const auto& key, const auto* entry) { OnChange(key, entry); };
    handlers.on_settled = [this] { OnSettled(); };
    handlers.on_end = [this](const Error& error) { OnEnd(error); };
    // No job's keys may lie below another's.
    const std::string job = ReplaceAll(ReplaceAll(spec_.job, "%", "%25"), "/", "%2F");
    session_.emplace(loop_, spec_, server_, fmt::format("{}/rankrun/{}/", spec_.etcd_prefix, job),
                     listener_, std::move(handlers));
  }

  void OnChange(const std::string& key, const EtcdSession::Entry* entry) {
    const NodeId id = key.substr(0, key.find('/'));
    if (key == id + "/state") return OnStateChange(id, key, entry);
    const Result<Json> value = entry != nullptr ? Unseal(key, entry->value) : Error();
    if (!value) return;
    if (key == id + "/minutes" || key == kEnded) {
      // An end from before this launcher first came is an earlier run's.
      const bool is_earlier_run = key == kEnded && (!job_has_begun_ || entry->modified < came_at_);
      if (is_earlier_run || entry->modified < stay_.plan_revision) return;
      stay_.published = PublishedPlanFromJson(*value);
      stay_.plan_revision = entry->modified;
      stay_.plan_is_new = true;
      if (key == kEnded) stay_.published.statuses.try_emplace(stay_.id, Json::Object());
    } else if (stay_.is_in && id != stay_.id &&
               (*value)["to"].text().value_or(stay_.id) == stay_.id) {
      const Json& part = (*value)["part"];
      if (part.is_null()) return listener_.OnMail(id, (*value)["body"]);
      if (const std::optional<Json> body = stay_.long_mail[id].Add(part))
        listener_.OnMail(id, *body);
    }
  }

  void OnStateChange(const NodeId& id, const std::string& key, const EtcdSession::Entry* entry) {
    if (entry == nullptr) {
      stay_.nodes.erase(id);
      stay_.long_mail.erase(id);
      if (stay_.is_coordinator) {
        listener_.OnNodeLost(id, {"its lease in etcd ended", spec_.quorum.silence + 2s});
      }
      return;
    }
    const bool is_new = !stay_.nodes.contains(id);
    const Node& node = stay_.nodes[id] = {entry->created, Unseal(key, entry->value)};
    if (!stay_.is_coordinator) return;
    if (node.state) {
      listener_.OnState(id, *node.state);
    } else if (is_new) {
      listener_.OnNotice("refused a launcher: " + node.state.error().message);
    }
  }

  void OnSettled() {
    const auto own = stay_.nodes.find(stay_.id);
    if (own == stay_.nodes.end()) {
      if (stay_.is_in) OnEnd(Fail("its key in etcd was removed"));
      return;
    }
    const Node* oldest = &own->second;
    const Node* oldest_trusted = oldest;
    for (const auto& [id, node] : stay_.nodes) {
      if (node.created < oldest->created) oldest = &node;
      if (node.state && node.created < oldest_trusted->created) oldest_trusted = &node;
    }
    if (!std::exchange(stay_.is_in, true)) {
      retry_.End();
      unheard_.SetAfter(3s);
      if (came_at_ == 0) came_at_ = own->second.created;
      if (!oldest->state && !job_has_begun_) {
        return GiveUp(Fail("the job in etcd refused this node: {}", oldest->state.error().message));
      }
    }
    const auto status = stay_.published.statuses.find(stay_.id);
    const bool is_addressed = status != stay_.published.statuses.end();
    if (std::exchange(stay_.plan_is_new, false) && is_addressed) {
      listener_.OnPlanUpdate(stay_.published.plan, status->second);
    }
    const bool is_over = stay_.published.final && is_addressed;
    if (!stay_.is_coordinator && oldest_trusted == &own->second && !is_over && !on_closed_)
      BecomeCoordinator();
  }

  void BecomeCoordinator() {
    stay_.is_coordinator = true;
    // A plan that names nobody who is here is that of a run that was killed.
    const bool is_ours = HasFollowers() || stay_.published.statuses.contains(stay_.id);
    if (stay_.published.final || !is_ours) stay_.published = {};
    listener_.OnBecameCoordinator(stay_.published);
    std::map<int64_t, NodeId> by_age;
    for (const auto& [id, node] : stay_.nodes) {
      if (node.state) by_age[node.created] = id;
    }
    for (const auto& [created, id] : by_age) listener_.OnState(id, *stay_.nodes.at(id).state);
  }

  void ExplainSilence() {
    if (!session_ || on_closed_ || stay_.is_coordinator ||
        stay_.published.statuses.contains(stay_.id))
      return;
    listener_.OnNotice(
        fmt::format("waiting for older nodes with this --rdzv-id; if they were killed, their "
                    "leases end within {}",
                    FormatDuration(spec_.quorum.silence + 1s)));
  }

  bool HasFollowers() const {
    return std::ranges::any_of(stay_.published.statuses, [&](const auto& entry) {
      return entry.first != stay_.id && stay_.nodes.contains(entry.first);
    });
  }

  void OnEnd(const Error& error) {
    session_.reset();
    stay_.is_coordinator = false;
    if (on_closed_) return;
    if (stay_.is_in && job_has_begun_) return listener_.OnDisconnected({error.message});
    if (error.number == EPROTO) {
      return GiveUp(
          Fail("cannot use etcd at {}: {}", FormatEndpoint(spec_.host, spec_.port), error.message));
    }
    if (!stay_.is_in) return retry_.Retry(error.message);
    listener_.OnStartingOver();
    retry_.Begin(spec_.reach_timeout);
  }

  void GiveUp(const Error& error) {
    retry_.End();
    listener_.OnFailed(error);
  }

  void Left() {
    session_.reset();
    Copy(on_closed_)();
  }

  EventLoop& loop_;
  const RendezvousSpec& spec_;
  Listener& listener_;
  EtcdServer server_;
  RetryLoop retry_;
  Awaiter closing_;
  Timer out_of_time_;
  Timer unheard_{loop_, [this] { ExplainSilence(); }};
  std::optional<EtcdSession> session_;
  Stay stay_;
  int64_t came_at_ = 0;  // the revision of this launcher's first state
  bool job_has_begun_ = false;
  std::function<void()> on_closed_;
};

}  // namespace

std::unique_ptr<Transport> OpenEtcdTransport(EventLoop& loop, const RendezvousSpec& spec,
                                             Transport::Listener& listener) {
  return std::make_unique<EtcdTransport>(loop, spec, listener);
}

}  // namespace rankrun
