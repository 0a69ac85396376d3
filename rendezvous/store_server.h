#pragma once

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/event_loop.h"
#include "base/fd.h"
#include "rendezvous/store.h"

namespace rankrun {

// The sockets that a store will serve. They are bound before any rank starts.
struct StoreListeners {
  std::vector<Fd> sockets;
  uint16_t port = 0;
  bool local_peers_only = false;
};

// For ranks on this machine that will connect to `host`. Port 0 picks a free one. No name is
// looked up: any host but loopback is served on all addresses, to local peers only.
Result<StoreListeners> ListenForLocalRanks(const std::string& host, uint16_t port);

// Serves a Store over TCP. A client that misbehaves loses its connection and nothing else.
class StoreServer {
 public:
  // `on_trouble` gets a message for the user when a PyTorch client cannot be served.
  StoreServer(EventLoop& loop, StoreListeners listeners,
              std::function<void(const std::string&)> on_trouble);
  ~StoreServer();

  uint16_t port() const { return listeners_.port; }
  // Drops all keys and connections, those not yet accepted too.
  void Reset();

 private:
  struct Connection;

  void AcceptFrom(int listener_fd);
  void WantConnections(bool wanted);
  void Receive(Store::Client client);
  void Serve(Store::Client client);
  void Queue(Store::Client client, std::string_view bytes);
  void FlushQueued();
  void Drop(Store::Client client);

  EventLoop& loop_;
  StoreListeners listeners_;
  std::function<void(const std::string&)> on_trouble_;
  std::vector<std::unique_ptr<Watch>> accepting_;
  Timer resume_accepting_;
  std::unique_ptr<Store> store_;
  std::unordered_map<Store::Client, std::unique_ptr<Connection>> connections_;
  std::vector<Store::Client> to_flush_;
  Store::Client next_client_ = 0;
  Bytes buffered_ = 0;  // of unfinished requests and unsent replies, over all connections
};

}  // namespace rankrun
