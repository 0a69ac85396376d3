#include "host/net/request_server.h"

#include <sys/socket.h>

namespace rankrun {
namespace {

constexpr size_t kMostClients = 64;
constexpr size_t kLongestRequest = 16 * kKiB;
constexpr Duration kPatience = 30s;

}  // namespace

struct RequestServer::Client {
  Client(RequestServer& server, int64_t number, Fd connection)
      : fd(std::move(connection)),
        watch(
            server.loop_, fd.get(), [&server, number] { server.Receive(number); },
            [&server, number] { server.Send(number); }),
        overdue(server.loop_, [&server, number] { server.clients_.erase(number); }) {
    overdue.SetAfter(kPatience);
  }

  Fd fd;
  FdWatcher watch;
  Timer overdue;
  std::string request;
  std::string unsent;
};

RequestServer::RequestServer(EventLoop& loop, std::vector<Fd> listeners, Handler handler)
    : loop_(loop),
      handler_(std::move(handler)),
      acceptor_(loop, std::move(listeners),
                [this](Fd connection, char /*first_byte*/) { Admit(std::move(connection)); }) {}

RequestServer::~RequestServer() = default;

void RequestServer::Admit(Fd connection) {
  if (clients_.size() == kMostClients) clients_.erase(clients_.begin());
  const int64_t number = next_number_++;
  clients_[number] = std::make_unique<Client>(*this, number, std::move(connection));
  Receive(number);
}

void RequestServer::Receive(int64_t number) {
  Client& client = *clients_.at(number);
  char chunk[4 * kKiB];
  const ssize_t got = recv(client.fd.get(), chunk, sizeof chunk, 0);
  if (got < 0 && errno == EAGAIN) return;
  if (got <= 0 || client.request.append(chunk, got).size() > kLongestRequest) {
    clients_.erase(number);
    return;
  }
  const Reply reply = [this, number](std::string text) {
    const auto found = clients_.find(number);
    if (found == clients_.end()) return;
    found->second->unsent = std::move(text);
    found->second->watch.WantOutput(true);
  };
  if (handler_(client.fd.get(), client.request, reply)) client.watch.WantInput(false);
}

void RequestServer::Send(int64_t number) {
  Client& client = *clients_.at(number);
  const ssize_t sent =
      send(client.fd.get(), client.unsent.data(), client.unsent.size(), MSG_NOSIGNAL);
  if (sent < 0 && errno == EAGAIN) return;
  if (sent < 0 || client.unsent.erase(0, sent).empty()) clients_.erase(number);
}

}  // namespace rankrun
