#include "rendezvous/store_thread.h"

#include <mutex>

#include "base/thread.h"

namespace rankrun {

struct StoreThread::Shared : std::enable_shared_from_this<Shared> {
  Shared(EventLoop& main_loop, std::function<void(const std::string&)> handler)
      : launcher_loop(&main_loop), on_trouble(std::move(handler)) {}

  void Complain(const std::string& message) {
    const std::lock_guard lock(mutex);
    if (launcher_loop == nullptr) return;
    launcher_loop->Post([self = shared_from_this(), message] { self->on_trouble(message); });
  }

  void Serve() {
    try {
      loop.Run();
    } catch (const std::exception& error) {  // descriptors or memory have run out
      Complain(fmt::format("the store has stopped: {}; see ulimit -a", error.what()));
      server.Reset();
    }
  }

  std::mutex mutex;
  EventLoop* launcher_loop;  // null once it may be gone
  std::function<void(const std::string&)> on_trouble;
  EventLoop loop;
  StoreServer server{loop, [this](const std::string& message) { Complain(message); }};
};

StoreThread::StoreThread(EventLoop& loop, std::function<void(const std::string&)> on_trouble)
    : shared_(std::make_shared<Shared>(loop, std::move(on_trouble))) {}

StoreThread::~StoreThread() {
  const std::lock_guard lock(shared_->mutex);
  shared_->launcher_loop = nullptr;
  shared_->loop.Stop();
}

void StoreThread::Adopt(Fd connection) {
  if (!is_running_) {
    const Status started = StartThread([shared = shared_] { shared->Serve(); });
    if (!started) return shared_->on_trouble("the store " + started.error().message);
    is_running_ = true;
  }
  shared_->loop.Post([&server = shared_->server, fd = std::make_shared<Fd>(std::move(connection))] {
    server.Adopt(std::move(*fd));
  });
}

void StoreThread::Reset() {
  if (is_running_) shared_->loop.Post([&server = shared_->server] { server.Reset(); });
}

const StoreServer& StoreThread::server() const { return shared_->server; }

}  // namespace rankrun
