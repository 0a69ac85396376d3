#include "rendezvous/etcd/etcd_call.h"

#include <algorithm>

#include "base/text.h"

namespace rankrun {
namespace {

constexpr size_t kLongestAnswer = 256 * kMiB;

Result<size_t> Transferred(ssize_t count) {
  if (count >= 0) return static_cast<size_t>(count);
  return Error{ToLower(std::strerror(errno)), errno};
}

}  // namespace

int64_t EtcdNumber(const Json& json) {
  return json.integer().value_or(ToNumber<int64_t>(json.text().value_or("")).value_or(0));
}

EtcdCall::EtcdCall(EventLoop& loop, EtcdServer& server, const std::string& method,
                   const Json& request, std::function<void(const Result<Json>&)> on_answer)
    : loop_(loop),
      server_(server),
      streams_(method == "watch"),
      on_answer_(std::move(on_answer)),
      dialer_(loop),
      overdue_(loop, [this] { Fail({"it does not answer"}); }) {
  const std::string body = request.Compact();
  unsent_ = fmt::format(
      "POST /v3/{} HTTP/1.1\r\nHost: {}\r\nContent-Type: application/json\r\n"
      "Grpc-Metadata-Hasleader: true\r\nContent-Length: {}\r\n\r\n{}",
      method, FormatEndpoint(server.host, server.port), body.size(), body);
  overdue_.SetAfter(server.patience);
  const auto connected = [this](Result<Fd> connection) { OnConnected(std::move(connection)); };
  if (server.working_address) {
    dialer_.Connect({*server.working_address}, connected);
    return;
  }
  dialer_.Resolve(server.host, server.port, [this, connected](const Dialer::Lookup& found) {
    if (!found) return Fail(found.error());
    std::vector<Address> members = *found;
    std::rotate(members.begin(), members.begin() + server_.failures % std::ssize(members),
                members.end());
    dialer_.Connect(members, connected);
  });
}

void EtcdCall::OnConnected(Result<Fd> connection) {
  if (!connection) return Fail({connection.error().message});
  socket_ = std::move(*connection);
  server_.working_address = Address::PeerOf(socket_.get());
  server_.location = {Address::LocalOf(socket_.get()).host(), server_.working_address->host()};
  DetectSilence(socket_.get(), server_.patience);
  if (server_.tls) tls_.emplace(*server_.tls, socket_.get(), server_.host);
  watch_.emplace(
      loop_, socket_.get(), [this] { Pump(); }, [this] { Pump(); });
  Pump();
}

void EtcdCall::Pump() {
  const std::shared_ptr<bool> alive = alive_;
  Status status = Send();
  // A server that refuses our certificate says why, and then closes.
  if (status || (status.error().number != EAGAIN && status.error().number != EPROTO)) {
    status = Receive();
  }
  if (!*alive || !watch_) return;
  if (!status && status.error().number != EAGAIN) return Fail(status.error());
  watch_->WantOutput(tls_ ? tls_->wants_output() : !unsent_.empty());
}

Status EtcdCall::Send() {
  while (!unsent_.empty()) {
    RANKRUN_ASSIGN(const size_t sent, tls_ ? tls_->Write(unsent_)
                                           : Transferred(send(socket_.get(), unsent_.data(),
                                                              unsent_.size(), MSG_NOSIGNAL)));
    if (sent == 0) return Error{"it closed the connection"};
    unsent_.erase(0, sent);
  }
  return kOk;
}

Status EtcdCall::Receive() {
  char chunk[64 * kKiB];
  for (const std::shared_ptr<bool> alive = alive_; *alive && watch_;) {
    RANKRUN_ASSIGN(const size_t got,
                   tls_ ? tls_->Read(chunk, sizeof chunk)
                        : Transferred(recv(socket_.get(), chunk, sizeof chunk, 0)));
    if (got == 0) {
      return Error{tls_ || reader_.status() != 0
                       ? "it closed the connection"
                       : "it hangs up; if it expects TLS, add --rdzv-conf protocol=https"};
    }
    RANKRUN_TRY(Digest({chunk, got}));
  }
  return kOk;
}

Status EtcdCall::Digest(std::string_view bytes) {
  RANKRUN_ASSIGN(const std::string more, reader_.Add(bytes));
  size_t searched = body_.size();
  body_ += more;
  if (body_.size() > kLongestAnswer) return Error{"its answer is too long"};
  const auto on_answer = on_answer_;
  if (streams_ && reader_.status() == 200) {
    const std::shared_ptr<bool> alive = alive_;
    for (size_t end = 0; *alive && (end = body_.find('\n', searched)) != std::string::npos;
         searched = 0) {
      RANKRUN_ASSIGN(const Json answer, Interpret(std::string_view(body_).substr(0, end)));
      body_.erase(0, end + 1);
      overdue_.Cancel();
      on_answer(answer);
    }
    if (*alive && reader_.done()) return Error{"it ended the watch"};
  } else if (reader_.done()) {
    RANKRUN_ASSIGN(const Json answer, Interpret(body_));
    overdue_.Cancel();
    watch_.reset();
    on_answer(answer);
  }
  return kOk;
}

Result<Json> EtcdCall::Interpret(std::string_view text) const {
  const Json answer = Json::Parse(text).value_or({});
  if (reader_.status() == 200 && answer["error"].is_null() && !answer.is_null()) {
    return answer["result"].is_null() ? answer : answer["result"];
  }
  const std::string message = Printable(answer["message"].text().value_or(
      answer["error"]["message"].text().value_or(std::string(Trim(text.substr(0, 200))))));
  if (Contains(message, "lease not found")) return Error{message, ENOENT};
  if (answer.is_null() && reader_.status() < 500) {
    return Error{fmt::format("it does not serve etcd's v3 API as JSON (HTTP {}: {}); use etcd 3.4 "
                             "or later, with --enable-grpc-gateway",
                             reader_.status(), message),
                 EPROTO};
  }
  const bool is_refusal = reader_.status() >= 400 && reader_.status() <= 403;
  return Error{fmt::format("it says {}", Quoted(message)), is_refusal ? EPROTO : 0};
}

void EtcdCall::Fail(const Error& error) {
  server_.working_address.reset();
  ++server_.failures;
  dialer_.Cancel();
  overdue_.Cancel();
  watch_.reset();
  Copy(on_answer_)(error);
}

}  // namespace rankrun
