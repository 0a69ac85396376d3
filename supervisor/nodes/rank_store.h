#pragma once

#include <list>
#include <optional>
#include <string>

#include "base/console.h"
#include "host/net/acceptor.h"
#include "rendezvous/store/store_thread.h"
#include "supervisor/model/job_spec.h"

namespace rankrun {

// The store in which ranks meet, as node 0 provides it: its port, and an empty one each attempt.
class RankStore {
 public:
  RankStore(EventLoop& loop, const JobSpec& spec, Console& console);

  // Binds now what can be, so that a busy port fails before anything starts.
  Status Reserve();
  // Empties it for ranks that will connect to `address`, and returns its port.
  Result<uint16_t> Prepare(const std::string& address);
  // Serves another, for this attempt, to ranks that dial a port of their own choosing.
  Status AlsoServe(const std::string& address, uint16_t port);
  void CloseExtras() { extras_.clear(); }
  // With static rendezvous, ranks' connections come in by the transport's port.
  bool Adopt(Fd& connection);

  bool shares_port_with_rendezvous() const { return spec_.rendezvous.backend == Backend::kStatic; }
  // Null unless this launcher serves it.
  const StoreServer* server() const {
    return prepared_ && !spec_.store.hosted_by_rank0 ? &server_.server() : nullptr;
  }

 private:
  struct ExtraStore {
    std::optional<StoreThread> server;
    std::optional<Acceptor> acceptor;
  };

  Status Bind(const std::string& host);
  void Complain(const std::string& message);

  EventLoop& loop_;
  const JobSpec& spec_;
  Console& console_;
  StoreThread server_;
  std::optional<Acceptor> acceptor_;
  std::list<ExtraStore> extras_;
  std::string bound_for_;
  uint16_t port_ = 0;
  bool prepared_ = false;
  bool complained_ = false;
};

}  // namespace rankrun
