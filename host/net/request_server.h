#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "host/net/acceptor.h"

namespace rankrun {

// Answers one short request on each connection, and closes it. Clients are limited in number, size
// and time, and the oldest makes way.
class RequestServer {
 public:
  using Reply = std::function<void(std::string)>;
  // Hears all that a client has sent so far. Returns false while that is not a whole request;
  // otherwise it calls `reply`, then or later.
  using Handler = std::function<bool(int socket_fd, std::string_view request, Reply reply)>;

  RequestServer(EventLoop& loop, std::vector<Fd> listeners, Handler handler);
  ~RequestServer();

 private:
  struct Client;

  void Admit(Fd connection);
  void Receive(int64_t number);
  void Send(int64_t number);

  EventLoop& loop_;
  Handler handler_;
  std::map<int64_t, std::unique_ptr<Client>> clients_;
  int64_t next_number_ = 0;
  Acceptor acceptor_;
};

}  // namespace rankrun
