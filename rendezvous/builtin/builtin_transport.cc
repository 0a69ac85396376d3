#include "rendezvous/builtin/builtin_transport.h"

#include <algorithm>

#include "base/background.h"
#include "base/text.h"
#include "rendezvous/builtin/endpoint_file.h"
#include "rendezvous/builtin/handover_note.h"
#include "rendezvous/builtin/hub_registration.h"
#include "rendezvous/builtin/spoke.h"
#include "rendezvous/retry_loop.h"

namespace rankrun {
namespace {

// Even for an endpoint on loopback: the other nodes may have been given a real address.
constexpr const char* kEverywhere = "::";
// At an endpoint that another job holds, this job's launcher on that machine is the best host.
constexpr Duration kWaitForBetterHost = 10s;
// The last run's launcher may still be closing, or the port be some connection's for a moment.
constexpr Duration kPatienceWithBusyPort = 1s;

// For a hub that is known to run to find the endpoint, and claim the job before it begins again.
constexpr Duration kTimeToBeListed = 3s;

bool NamesThisMachine(const std::string& host, const Dialer::Lookup& addresses) {
  const std::string given = ToLower(host);
  const std::string own = ToLower(HostName());
  if (given == own) return true;
  if (addresses) return std::ranges::any_of(*addresses, BelongsToThisMachine);
  return given.starts_with(own + ".") || own.starts_with(given + ".");
}

class BuiltInTransport : public Transport {
 public:
  BuiltInTransport(EventLoop& loop, const RendezvousSpec& spec, Listener& listener)
      : loop_(loop),
        spec_(spec),
        listener_(listener),
        dialer_(loop),
        retry_(
            loop, spec, listener, [this] { Seek(); }, [this] { CloseConnection(); }),
        closing_(loop) {
    retry_.Begin(spec.reach_timeout);
  }

  void Post(const Json& state) override {
    if (spoke_) spoke_->Send(Json::Object{{"state", state}});
    if (hub_) Later([this, id = hub_->own_id(), state] { listener_.OnState(id, state); });
  }

  void Publish(const PublishedPlan& published) override {
    if (!hub_) return;
    if (published.final) Unregister();
    hub_->Publish(published);
    const auto own = published.statuses.find(hub_->own_id());
    if (own == published.statuses.end()) return;
    Later([this, plan = published.plan, status = own->second] {
      listener_.OnPlanUpdate(plan, status);
    });
  }

  void Mail(const std::optional<NodeId>& to, const Json& body) override {
    if (spoke_) spoke_->Send(Json::Object{{"mail", body}, {"to", to}});
    if (hub_) hub_->Deliver(hub_->own_id(), to, body);
  }

  void NoteJobBegun() override {
    if (!std::exchange(job_has_begun_, true)) begun_at_ = Clock::now();
    if (hub_) hub_->NoteJobBegun(begun_at_);
  }

  void Rejoin() override { retry_.Begin(spec_.quorum.join_timeout); }

  void LendPort(bool lent) override {
    if (!hub_ || std::exchange(port_is_lent_, lent) == lent) return;
    if (lent) {
      Unregister();
      hub_->StopListening();
    } else if (Result<Listeners> endpoint = ListenFor(kEverywhere, spec_.port)) {
      hub_->Listen(std::move(*endpoint));
    }
  }

  void Close(const std::vector<NodeId>& successors, std::function<void()> then) override {
    retry_.End();
    CloseConnection();
    Unregister();
    pointer_.reset();
    join_own_hub_.Cancel();
    if (hub_ && !successors.empty()) hub_->HandOver(successors);
    const bool lingers = hub_ && (!successors.empty() || hub_->has_said_all());
    closing_.Await(
        [this, lingers,
         give_up_at = Clock::now() + std::min(spec_.close_timeout, spec_.quorum.silence)] {
          return !lingers || !hub_->has_followers() || Clock::now() > give_up_at;
        },
        [this, then = std::move(then)] {
          const std::optional<Address> successor = hub_ ? hub_->successor() : std::nullopt;
          hub_.reset();
          successor&& endpoint_is_here_&& job_has_begun_ ? handover_note_.Write(*successor, then)
                                                         : then();
        });
  }

 private:
  void Later(std::function<void()> task) { mailbox_.sender()(std::move(task)); }

  // One try at hosting or joining. A node that has been part of the job never starts a second hub.
  void Seek() {
    if (moved_to_) return Join({*moved_to_});
    if (spec_.backend == Backend::kFile) return SeekByFile();
    dialer_.Resolve(spec_.host, spec_.port, [this](const Dialer::Lookup& addresses) {
      endpoint_is_here_ = NamesThisMachine(spec_.host, addresses);
      if (job_has_begun_ || !spec_.is_host.value_or(endpoint_is_here_))
        return JoinEndpoint(addresses);
      spec_.backend == Backend::kC10d ? HostUnlessCutOff(addresses) : HostOrJoin(addresses);
    });
  }

  void JoinEndpoint(const Dialer::Lookup& addresses) {
    addresses ? Join(*addresses) : retry_.Retry(addresses.error().message);
  }

  void HostOrJoin(const Dialer::Lookup& addresses) {
    Result<Listeners> listeners = ListenFor(kEverywhere, spec_.port, BusyPort::kIsExpected);
    if (listeners) return HostAtEndpoint(std::move(*listeners));
    if (listeners.error().number != EADDRINUSE) return GiveUp(listeners.error());
    if (!port_busy_since_) port_busy_since_ = Clock::now();
    Join(addresses.value_or({*Address::Parse("127.0.0.1", spec_.port)}));
  }

  void HostUnlessCutOff(const Dialer::Lookup& addresses) {
    handover_note_.FindOldJob([this, addresses](const Result<HandoverNote::OldJob>& old_job) {
      if (!old_job) {
        if (!std::exchange(told_of_old_job_, true)) listener_.OnNotice(old_job.error().message);
        return retry_.Retry(old_job.error().message);
      }
      expects_older_hub_ = *old_job == HandoverNote::OldJob::kRunning;
      HostOrJoin(addresses);
    });
  }

  // The file is on a shared disk, which may not answer. RetryLoop gives up in time.
  void SeekByFile() {
    struct Found {
      Result<EndpointFile> claimed = Error{.number = EWOULDBLOCK};
      std::vector<Address> hub;
    };
    background_.Run<Found>(
        [] { return false; },
        [spec = spec_, may_host = !job_has_begun_ && spec_.is_host.value_or(true)] {
          return may_host ? Found{EndpointFile::Claim(spec), EndpointFile::Read(spec)}
                          : Found{.hub = EndpointFile::Read(spec)};
        },
        [this](std::optional<Found>& found) {
          if (!found->claimed)
            return found->claimed.error().number == EWOULDBLOCK ? Join(found->hub)
                                                                : GiveUp(found->claimed.error());
          Result<Listeners> listeners = ListenFor(kEverywhere, 0);
          if (!listeners) return GiveUp(listeners.error());
          const auto held = std::make_shared<Listeners>(std::move(*listeners));
          PointTo(std::move(*found->claimed), held->port, [this, held](const Status& pointed) {
            pointed ? Host(std::move(*held), {}) : GiveUp(pointed.error());
          });
        });
  }

  void PointTo(EndpointFile claimed, uint16_t port,
               const std::function<void(const Status&)>& then) {
    std::vector<std::string> hosts = OutwardAddresses();
    if (Address::Parse(spec_.local_address, 0)) hosts = {spec_.local_address};
    if (hosts.empty()) hosts = {"127.0.0.1"};
    endpoint_file_ = std::make_shared<EndpointFile>(std::move(claimed));
    background_.Run<Status>(
        [] { return false; },
        [endpoint_file = endpoint_file_, hosts, port] { return endpoint_file->Point(hosts, port); },
        [then](const std::optional<Status>& pointed) { then(*pointed); });
  }

  void HostAtEndpoint(Listeners listeners) {
    Host(std::move(listeners), {});
    // Told to host at an address that is not visibly its own: it may be, or a rival's.
    if (endpoint_is_here_) return;
    Register(spec_.port, false);
    doubt_endpoint_.SetAfter(std::min<Duration>(5s, spec_.quorum.join_timeout / 2));
  }

  void DoubtEndpoint() {
    if (job_has_begun_ || !hub_ || hub_->has_followers()) return;
    const bool is_static = spec_.backend == Backend::kStatic;
    listener_.OnNotice(fmt::format(
        "no node has come to this one, which {}, and {} is no address of this one; if that is "
        "the right node, {}, or else give {} an address of this one, such as {}",
        is_static ? "is node 0" : "hosts the rendezvous", Printable(spec_.host),
        is_static ? "give this one its own --node-rank" : "leave is_host out here",
        is_static ? "--master-addr" : "--rdzv-endpoint",
        OutwardAddresses().empty() ? "127.0.0.1" : OutwardAddresses()[0]));
  }

  std::optional<int> OfferPort() {
    Result<Listeners> listeners = ListenFor(kEverywhere, 0);
    if (!listeners) return std::nullopt;
    return offered_.emplace(std::move(*listeners)).port;
  }

  void HostElsewhere(const PublishedPlan& published) {
    if (!offered_ && !OfferPort()) return GiveUp(Fail("cannot open a port for the rendezvous"));
    const uint16_t port = offered_->port;
    Host(*std::exchange(offered_, std::nullopt), published);
    if (spec_.backend != Backend::kFile) return Register(port, endpoint_is_here_);
    background_.Run<Result<EndpointFile>>(
        [] { return false; }, [spec = spec_] { return EndpointFile::Claim(spec); },
        [this, port](std::optional<Result<EndpointFile>>& claimed) {
          if (*claimed) PointTo(std::move(**claimed), port, [](const Status& /*pointed*/) {});
        });
  }

  void OnSuperseded(const std::string& host, uint16_t port) {
    registration_.reset();
    join_own_hub_.Cancel();
    pointer_ = std::move(hub_);
    spec_.is_host = false;
    moved_to_ = Address::Parse(host, port);
    listener_.OnStartingOver();
    retry_.Begin(spec_.reach_timeout);
  }

  // Its ranks are killed at once: were they to save, they would overwrite the older job's work.
  void Yield() {
    if (hub_) hub_->Dissolve();
    Later([this] {
      CloseConnection();
      Unregister();
      GiveUp(Error{kYieldedToOlderJob});
      listener_.OnDisconnected({kYieldedToOlderJob});
    });
  }

  void Host(Listeners listeners, const PublishedPlan& published) {
    retry_.End();
    hub_ = std::make_unique<Hub>(
        loop_, spec_, listener_,
        Hub::Handlers{[this](const std::string& host, uint16_t port) { OnSuperseded(host, port); },
                      [this] { Yield(); }});
    if (job_has_begun_) {
      begun_at_ = std::min(begun_at_, Clock::now() - published.age);
      hub_->NoteJobBegun(begun_at_);
    }
    hub_->Listen(std::move(listeners));
    listener_.OnLease(std::nullopt);
    listener_.OnBecameCoordinator(published);
    std::exchange(expects_older_hub_, false) ? join_own_hub_.SetAfter(kTimeToBeListed)
                                             : listener_.OnJoined({.hosts = true});
  }

  void Register(uint16_t port, bool may_take_endpoint) {
    registration_.emplace(loop_, spec_, *hub_, port, may_take_endpoint, [this](bool is_older) {
      if (is_older) return Yield();
      if (job_has_begun_ && !std::exchange(told_of_rival_, true)) {
        listener_.OnNotice(
            "another job with this --rdzv-id runs at the endpoint; stop one of the two");
      }
      if (job_has_begun_ || hub_->has_followers()) return;
      // Joining the other hub ends in its refusal if the two really clash.
      registration_.reset();
      join_own_hub_.Cancel();
      hub_.reset();
      spec_.is_host = false;
      listener_.OnStartingOver();
      retry_.Begin(spec_.reach_timeout);
    });
  }

  void Unregister() {
    registration_.reset();
    endpoint_file_.reset();
  }

  void Join(const std::vector<Address>& addresses) {
    dialer_.Connect(addresses, [this](Result<Fd> connection) {
      if (!connection) return OnNoAnswer(connection.error());
      Spoke::Endings endings;
      endings.broken = [this](const Error& error) { OnBroken(error); };
      endings.moved = [this](const std::string& host, uint16_t port) { OnMoved(host, port); };
      endings.job_unknown = [this] { OnJobUnknown(); };
      endings.outranked = [this] { Yield(); };
      endings.offer_port = [this] { return OfferPort(); };
      endings.take_over = [this](const PublishedPlan& published) {
        CloseConnection();
        HostElsewhere(published);
      };
      spoke_.emplace(
          loop_, spec_, listener_, std::move(*connection), [this] { OnIn(); }, std::move(endings));
    });
  }

  void OnIn() {
    retry_.End();
    port_busy_since_.reset();
    is_in_ = true;
  }

  void OnNoAnswer(const Error& error) {
    if (job_has_begun_ && error.number == ECONNREFUSED) {
      return GiveUp(Fail("the job ended while this node was cut off from it"));
    }
    if (!job_has_begun_) moved_to_.reset();
    if (port_busy_since_ && Clock::now() > *port_busy_since_ + kPatienceWithBusyPort) {
      const Result<Listeners> busy = ListenFor(kEverywhere, spec_.port);
      if (!busy) return GiveUp(Fail("{}; choose another port", busy.error().message));
    }
    retry_.Retry(error.message);
  }

  void OnBroken(const Error& error) {
    const std::string hub_host = spoke_->hub_host();
    const bool was_in = is_in_;
    CloseConnection();
    if (!was_in) {
      if (error.number == EACCES || error.number == EPROTONOSUPPORT) {
        return GiveUp(Fail("the rendezvous refused this node: {}", error.message));
      }
      const bool hung_up = error.number == ESHUTDOWN || error.number == ECONNRESET;
      return OnNoAnswer(hung_up ? Fail("it hangs up, as torchrun would; run rankrun on every node")
                                : error);
    }
    if (job_has_begun_)
      return listener_.OnDisconnected({error.message, error.number == ESHUTDOWN ? hub_host : ""});
    moved_to_.reset();
    listener_.OnStartingOver();
    retry_.Begin(spec_.reach_timeout);
  }

  void OnMoved(const std::string& host, uint16_t port) {
    const bool was_in = is_in_;
    CloseConnection();
    moved_to_ = Address::Parse(host, port);
    port_busy_since_.reset();
    was_in ? retry_.Begin(spec_.quorum.silence) : retry_.Retry("it sent this node on");
  }

  void OnJobUnknown() {
    CloseConnection();
    port_busy_since_.reset();
    if (job_has_begun_) return OnNoAnswer({.number = ECONNREFUSED});
    if (!unknown_since_) unknown_since_ = Clock::now();
    const bool is_time = endpoint_is_here_ || Clock::now() > *unknown_since_ + kWaitForBetterHost;
    if (spec_.backend == Backend::kC10d && spec_.is_host.value_or(is_time)) {
      HostElsewhere({});
    } else {
      retry_.Retry("it is held by a job with another --rdzv-id");
    }
  }

  void CloseConnection() {
    dialer_.Cancel();
    background_.Cancel();
    handover_note_.Cancel();
    spoke_.reset();
    is_in_ = false;
  }

  void GiveUp(const Error& error) {
    retry_.End();
    listener_.OnFailed(error);
  }

  EventLoop& loop_;
  RendezvousSpec spec_;
  Listener& listener_;
  Dialer dialer_;
  RetryLoop retry_;
  Awaiter closing_;
  Background background_{loop_};
  HandoverNote handover_note_{loop_, spec_};
  Timer join_own_hub_{loop_, [this] { listener_.OnJoined({.hosts = true}); }};
  Timer doubt_endpoint_{loop_, [this] { DoubtEndpoint(); }};
  std::optional<Spoke> spoke_;
  std::unique_ptr<Hub> hub_;
  std::unique_ptr<Hub> pointer_;  // at the endpoint, for a job that is hosted elsewhere by now
  std::optional<Listeners> offered_;
  std::optional<HubRegistration> registration_;
  std::shared_ptr<EndpointFile> endpoint_file_;

  bool endpoint_is_here_ = false;
  bool is_in_ = false;
  bool told_of_rival_ = false;
  bool told_of_old_job_ = false;
  bool port_is_lent_ = false;
  bool expects_older_hub_ = false;
  bool job_has_begun_ = false;
  Instant begun_at_;
  std::optional<Address> moved_to_;
  std::optional<Instant> port_busy_since_;
  std::optional<Instant> unknown_since_;
  Mailbox mailbox_{loop_};
};

}  // namespace

std::unique_ptr<Transport> OpenBuiltInTransport(EventLoop& loop, const RendezvousSpec& spec,
                                                Transport::Listener& listener) {
  return std::make_unique<BuiltInTransport>(loop, spec, listener);
}

}  // namespace rankrun
