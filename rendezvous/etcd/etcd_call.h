#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/http.h"
#include "base/json.h"
#include "host/net/dialer.h"
#include "host/net/tls.h"
#include "rendezvous/membership.h"

namespace rankrun {

struct EtcdServer {
  std::string host;
  uint16_t port = 0;
  std::shared_ptr<TlsClient::Context> tls;
  Duration patience{};  // with each answer
  // Of the last connection. A name may stand for several members, of which one may be down.
  std::optional<Address> working_address;
  int64_t failures = 0;
  Location location;
};

// One request to etcd's v3 API, in the JSON form that every etcd since 3.4 serves, on a connection
// of its own. Destroying it cancels it, and the callback may do that.
class EtcdCall {
 public:
  // `on_answer` hears one answer or, for the method "watch", each of them; or else one error.
  // Error::number is EPROTO if trying again cannot help, and ENOENT if a lease is gone.
  EtcdCall(EventLoop& loop, EtcdServer& server, const std::string& method, const Json& request,
           std::function<void(const Result<Json>&)> on_answer);
  ~EtcdCall() { *alive_ = false; }

 private:
  void OnConnected(Result<Fd> connection);
  void Pump();
  Status Send();
  Status Receive();
  Status Digest(std::string_view bytes);
  Result<Json> Interpret(std::string_view text) const;
  void Fail(const Error& error);

  EventLoop& loop_;
  EtcdServer& server_;
  bool streams_;
  std::function<void(const Result<Json>&)> on_answer_;
  Dialer dialer_;
  Timer overdue_;
  Fd socket_;
  std::optional<TlsClient> tls_;
  std::optional<FdWatcher> watch_;
  std::string unsent_;
  HttpResponseReader reader_;
  std::string body_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>(true);
};

// etcd writes 64-bit numbers as text, and leaves out zeros.
int64_t EtcdNumber(const Json& json);

}  // namespace rankrun
