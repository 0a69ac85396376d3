#include "supervisor/nodes/rank_store.h"

#include "host/net/net.h"

namespace rankrun {

RankStore::RankStore(EventLoop& loop, const JobSpec& spec, Console& console)
    : loop_(loop),
      spec_(spec),
      console_(console),
      server_(loop, [this](const std::string& why) { Complain(why); }) {}

Status RankStore::Reserve() {
  return spec_.has_ranks() && spec_.is_alone() ? Bind(spec_.store.host) : kOk;
}

Result<uint16_t> RankStore::Prepare(const std::string& address) {
  if (!spec_.has_ranks()) return uint16_t{0};
  const bool is_first = !std::exchange(prepared_, true);
  server_.Reset();
  if (acceptor_) acceptor_->Clear();
  if (shares_port_with_rendezvous()) return spec_.store.port;
  if (spec_.is_alone()) {
    // Rank 0 binds the port itself, and another program may have taken the old one by now.
    if (!acceptor_ && !is_first) (void)Bind(spec_.store.host);
  } else if (!acceptor_ || bound_for_ != address) {
    RANKRUN_TRY(Bind(address));
  }
  return port_;
}

Status RankStore::Bind(const std::string& host) {
  acceptor_.reset();
  Result<Listeners> listeners = ListenFor(spec_.is_alone() ? "::" : host, spec_.store.port);
  if (!listeners) {
    return Fail("{}; choose another port, or give none to get a free one",
                listeners.error().message);
  }
  port_ = listeners->port;
  bound_for_ = host;
  if (spec_.store.hosted_by_rank0) return kOk;
  acceptor_.emplace(
      loop_, std::move(listeners->sockets),
      [this](Fd connection, char /*first_byte*/) { server_.Adopt(std::move(connection)); },
      [this](const Error& error) {
        Complain("the store " + error.message + "; raise ulimit -Hn");
      });
  if (spec_.is_alone()) acceptor_->ServeOnlyThisMachine();
  return kOk;
}

Status RankStore::AlsoServe(const std::string& address, uint16_t port) {
  constexpr size_t kMostExtras = 16;
  if (extras_.size() == kMostExtras) return Error();
  RANKRUN_ASSIGN(Listeners listeners,
                 ListenFor(spec_.is_alone() ? "::" : address, port, BusyPort::kIsExpected));
  ExtraStore& extra = extras_.emplace_back();
  extra.server.emplace(loop_, [this](const std::string& why) { Complain(why); });
  extra.acceptor.emplace(
      loop_, std::move(listeners.sockets),
      [&extra](Fd connection, char /*first_byte*/) { extra.server->Adopt(std::move(connection)); });
  if (spec_.is_alone()) extra.acceptor->ServeOnlyThisMachine();
  return kOk;
}

bool RankStore::Adopt(Fd& connection) {
  if (!shares_port_with_rendezvous() || !prepared_) return false;
  if (server() != nullptr) server_.Adopt(std::move(connection));
  return true;
}

void RankStore::Complain(const std::string& message) {
  if (!std::exchange(complained_, true)) console_.PrintMessage(message);
}

}  // namespace rankrun
