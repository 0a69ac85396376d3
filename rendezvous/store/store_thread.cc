#include "rendezvous/store/store_thread.h"

#include "base/thread.h"

namespace rankrun {

struct StoreThread::Shared {
  explicit Shared(std::function<void(const std::string&)> handler) : complain(std::move(handler)) {}

  void Serve() {
    try {
      // A client's next request comes within microseconds, and waking up is most of a round trip.
      loop.RunPolling(100us);
    } catch (const std::exception& error) {  // descriptors or memory have run out
      complain(fmt::format("the store has stopped: {}; see ulimit -a", error.what()));
      server.Reset();
    }
  }

  std::function<void(const std::string&)> complain;
  EventLoop loop;
  StoreServer server{loop, complain};
};

StoreThread::StoreThread(EventLoop& loop, std::function<void(const std::string&)> on_trouble)
    : mailbox_(loop),
      shared_(
          std::make_shared<Shared>([post = mailbox_.sender(), on_trouble = std::move(on_trouble)](
                                       const std::string& message) {
            post([on_trouble, message] { on_trouble(message); });
          })) {}

StoreThread::~StoreThread() { shared_->loop.Stop(); }

void StoreThread::Adopt(Fd connection) {
  if (!is_running_) {
    const Status started = StartThread([shared = shared_] { shared->Serve(); });
    if (!started) return shared_->complain("the store " + started.error().message);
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
