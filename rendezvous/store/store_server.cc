#include "rendezvous/store/store_server.h"

#include <sys/socket.h>

#include "base/text.h"

namespace rankrun {
namespace {

// A client that does not read its replies is not served further.
constexpr size_t kReplyBacklog = 1 * kMiB;
// Past this total, connections that hold more than a small buffer are dropped.
constexpr Bytes kMostBuffered = 1 * kGiB;
constexpr size_t kSmallBuffer = 16 * kKiB;
constexpr int kReadsInOneTurn = 16;
constexpr Duration kSilenceOfTorch20 = 300ms;

// A byte queue that gives its memory back when it empties.
class Buffer {
 public:
  explicit Buffer(Bytes& total) : total_(total) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { total_ -= std::ssize(view()); }

  std::string_view view() const { return std::string_view(bytes_).substr(start_); }

  void Append(std::string_view more) {
    if (start_ > bytes_.size() / 2) bytes_.erase(0, std::exchange(start_, 0));
    bytes_ += more;
    total_ += std::ssize(more);
  }

  void Consume(size_t length) {
    start_ += length;
    total_ -= static_cast<Bytes>(length);
    if (start_ < bytes_.size()) return;
    start_ = 0;
    bytes_.clear();
    if (bytes_.capacity() > 4 * kKiB) bytes_.shrink_to_fit();
  }

 private:
  Bytes& total_;
  std::string bytes_;
  size_t start_ = 0;
};

}  // namespace

struct StoreServer::Connection {
  Connection(StoreServer& server, Store::Client client, Fd accepted)
      : fd(std::move(accepted)),
        watch(
            server.loop_, fd.get(), [&server, client] { server.Receive(client); },
            [&server, client] {
              server.to_flush_.push_back(client);
              server.FlushQueued();
            }),
        input(server.buffered_),
        output(server.buffered_) {}

  Fd fd;
  FdWatcher watch;
  Buffer input;
  Buffer output;
  StoreDialect dialect = StoreDialect::kUnknown;
  size_t needed = 1;
  ListProgress progress;
  bool is_pytorch = false;
  bool held_back = false;
  std::unique_ptr<Timer> silence;
};

StoreServer::StoreServer(EventLoop& loop, std::function<void(const std::string&)> on_trouble)
    : loop_(loop), on_trouble_(std::move(on_trouble)) {
  Reset();
}

StoreServer::~StoreServer() { connections_.clear(); }

void StoreServer::Reset() {
  connections_.clear();
  arrivals_ = 0;
  has_waiting_clients_ = false;
  store_ = std::make_unique<Store>(
      [this](Store::Client client, std::string_view bytes) { Queue(client, bytes); });
}

void StoreServer::Adopt(Fd connection) {
  const Store::Client client = next_client_++;
  connections_[client] = std::make_unique<Connection>(*this, client, std::move(connection));
}

void StoreServer::Receive(Store::Client client) {
  char chunk[64 * kKiB];
  // A client's next request is often there by the time one is served, and reading it at once saves
  // a turn of the loop.
  for (int reads = 0; reads < kReadsInOneTurn; ++reads) {
    const auto found = connections_.find(client);
    if (found == connections_.end() || (reads > 0 && found->second->held_back)) return;
    Connection& connection = *found->second;
    const ssize_t got = recv(connection.fd.get(), chunk, sizeof chunk, 0);
    if (got < 0 && errno == EAGAIN) return;
    if (got <= 0) return Drop(client);
    connection.input.Append({chunk, static_cast<size_t>(got)});
    connection.silence.reset();
    Serve(client);
    FlushQueued();
  }
}

void StoreServer::Serve(Store::Client client) {
  Connection& connection = *connections_.at(client);
  std::string error;
  while (error.empty() && connection.input.view().size() >= connection.needed) {
    connection.held_back = connection.output.view().size() >= kReplyBacklog;
    if (connection.held_back) break;
    const ParsedRequest parsed =
        ParseStoreRequest(connection.input.view(), connection.dialect, &connection.progress);
    error = parsed.error;
    connection.needed = parsed.request ? 1 : parsed.length;
    if (parsed.request) {
      if (!std::exchange(connection.is_pytorch, true)) ++arrivals_;
      if (const Status handled = store_->Handle(client, *parsed.request); !handled) {
        error = handled.error().message;
      }
      connection.input.Consume(parsed.length);
    } else if (parsed.ambiguous) {
      connection.silence = std::make_unique<Timer>(loop_, [this, client, &connection] {
        if (char next = 0; recv(connection.fd.get(), &next, 1, MSG_PEEK) > 0) return;
        connection.dialect = StoreDialect::kTorch20;
        connection.needed = 1;
        Serve(client);
        FlushQueued();
      });
      connection.silence->SetAfter(kSilenceOfTorch20);
    }
  }
  has_waiting_clients_ = store_->has_waiting_clients();
  if (buffered_ + store_->parked() > kMostBuffered &&
      connection.input.view().size() + connection.output.view().size() + store_->ParkedBy(client) >
          kSmallBuffer) {
    error = fmt::format("over {} of requests, waits and replies are unfinished",
                        FormatSize(kMostBuffered));
  }
  connection.watch.WantInput(!connection.held_back);
  if (error.empty()) return;
  if (connection.is_pytorch) {  // a port scanner is not worth a message
    on_trouble_(fmt::format(
        "the store dropped a client because {}; with --store-host rank0, PyTorch hosts it", error));
  }
  Drop(client);
}

void StoreServer::Queue(Store::Client client, std::string_view bytes) {
  Buffer& output = connections_.at(client)->output;
  if (output.view().empty()) to_flush_.push_back(client);
  output.Append(bytes);
}

void StoreServer::FlushQueued() {
  for (const Store::Client client : std::exchange(to_flush_, {})) {
    const auto found = connections_.find(client);
    if (found == connections_.end()) continue;
    Connection& connection = *found->second;
    const std::string_view bytes = connection.output.view();
    const ssize_t sent = send(connection.fd.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) {
      Drop(client);
      continue;
    }
    if (sent > 0) connection.output.Consume(sent);
    connection.watch.WantOutput(!connection.output.view().empty());
    if (connection.held_back) Serve(client);
  }
  // What was served just now goes out on the loop's next turn, after other work.
  for (const Store::Client client : std::exchange(to_flush_, {})) {
    const auto found = connections_.find(client);
    if (found != connections_.end()) found->second->watch.WantOutput(true);
  }
}

void StoreServer::Drop(Store::Client client) {
  store_->Forget(client);
  has_waiting_clients_ = store_->has_waiting_clients();
  connections_.erase(client);
}

}  // namespace rankrun
