#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/event_loop.h"
#include "base/fd.h"

namespace rankrun {

// Accepts connections and holds them until they speak, so that silent ones cost the server
// nothing. When too many are silent, the oldest is dropped.
class Acceptor {
 public:
  // `first_byte` is still there to be read.
  using OnArrival = std::function<void(Fd connection, char first_byte)>;

  Acceptor(EventLoop& loop, std::vector<Fd> listeners, OnArrival on_arrival,
           std::function<void(const Error&)> on_trouble = {});

  // From now on, connections from other machines are closed as they are accepted.
  void ServeOnlyThisMachine() { is_local_ = true; }
  // Drops every connection that has not arrived, those not yet accepted too.
  void Clear();
  // How many connections that have proved nothing a server may hold.
  static size_t MostStrangers();

 private:
  struct Waiting {
    Fd fd;
    std::unique_ptr<FdWatcher> watch;
  };

  void AcceptFrom(int listener_fd);
  void WantConnections(bool wanted);
  // False if it is still silent.
  bool Dispatch(uint64_t number);

  EventLoop& loop_;
  std::vector<Fd> listeners_;
  OnArrival on_arrival_;
  std::function<void(const Error&)> on_trouble_;
  std::vector<std::unique_ptr<FdWatcher>> accepting_;
  Timer resume_accepting_;
  std::map<uint64_t, Waiting> waiting_;
  uint64_t next_number_ = 0;
  bool is_local_ = false;
};

}  // namespace rankrun
