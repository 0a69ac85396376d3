#pragma once

#include <functional>
#include <memory>
#include <string>

#include "rendezvous/store/store_server.h"

namespace rankrun {

// A StoreServer on a thread of its own, so that no client can keep the launcher from its signals.
// Its methods are the server's, for the launcher's loop, on which `on_trouble` is called too.
class StoreThread {
 public:
  StoreThread(EventLoop& loop, std::function<void(const std::string&)> on_trouble);
  StoreThread(const StoreThread&) = delete;
  ~StoreThread();

  // The first call starts the thread.
  void Adopt(Fd connection);
  void Reset();
  const StoreServer& server() const;

 private:
  struct Shared;
  Mailbox mailbox_;
  std::shared_ptr<Shared> shared_;
  bool is_running_ = false;
};

}  // namespace rankrun
