#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/event_loop.h"
#include "base/fd.h"
#include "rendezvous/store/store.h"

namespace rankrun {

// Serves a Store over TCP. A client that misbehaves loses its connection and nothing else.
class StoreServer {
 public:
  // `on_trouble` gets a message for the user when a PyTorch client cannot be served.
  StoreServer(EventLoop& loop, std::function<void(const std::string&)> on_trouble);
  ~StoreServer();

  void Adopt(Fd connection);
  // Drops all keys and connections.
  void Reset();

  // Since the last Reset. Any thread may ask.
  int64_t arrivals() const { return arrivals_; }
  bool has_waiting_clients() const { return has_waiting_clients_; }

 private:
  struct Connection;

  void Receive(Store::Client client);
  void Serve(Store::Client client);
  void Queue(Store::Client client, std::string_view bytes);
  void FlushQueued();
  void Drop(Store::Client client);

  EventLoop& loop_;
  std::function<void(const std::string&)> on_trouble_;
  std::atomic<int64_t> arrivals_ = 0;
  std::atomic<bool> has_waiting_clients_ = false;
  std::unique_ptr<Store> store_;
  std::unordered_map<Store::Client, std::unique_ptr<Connection>> connections_;
  std::vector<Store::Client> to_flush_;
  Store::Client next_client_ = 0;
  Bytes buffered_ = 0;  // of unfinished requests and unsent replies, over all connections
};

}  // namespace rankrun
