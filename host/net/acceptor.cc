#include "host/net/acceptor.h"

#include <algorithm>

#include "host/net/net.h"

namespace rankrun {

Acceptor::Acceptor(EventLoop& loop, std::vector<Fd> listeners, OnArrival on_arrival,
                   std::function<void(const Error&)> on_trouble)
    : loop_(loop),
      listeners_(std::move(listeners)),
      on_arrival_(std::move(on_arrival)),
      on_trouble_(std::move(on_trouble)),
      resume_accepting_(loop, [this] { WantConnections(true); }) {
  for (const Fd& socket : listeners_) {
    accepting_.push_back(std::make_unique<FdWatcher>(
        loop, socket.get(), [this, fd = socket.get()] { AcceptFrom(fd); }));
  }
}

size_t Acceptor::MostStrangers() {
  static const size_t kMost = std::min<size_t>(OpenFileLimit() / 8, 4096);
  return kMost;
}

void Acceptor::Clear() {
  waiting_.clear();
  for (const Fd& socket : listeners_) {
    for (int dropped = 0; dropped < 1 << 16 && Accept(socket.get());) ++dropped;
  }
}

void Acceptor::WantConnections(bool wanted) {
  for (const auto& watch : accepting_) watch->WantInput(wanted);
}

void Acceptor::AcceptFrom(int listener_fd) {
  for (int batch = 0; batch < 64; ++batch) {
    Result<Fd> fd = Accept(listener_fd);
    if (!fd) {
      if (fd.error().number == EAGAIN || fd.error().number == ECONNABORTED) return;
      if (on_trouble_) on_trouble_(fd.error());
      WantConnections(false);  // out of descriptors: the listener would stay ready, and spin
      return resume_accepting_.SetAfter(100ms);
    }
    if (is_local_ && !BelongsToThisMachine(Address::PeerOf(fd->get()))) continue;
    const uint64_t number = next_number_++;
    Waiting& added = waiting_[number] = {std::move(*fd)};
    if (Dispatch(number)) continue;
    added.watch =
        std::make_unique<FdWatcher>(loop_, added.fd.get(), [this, number] { Dispatch(number); });
    if (waiting_.size() > MostStrangers() && !Dispatch(waiting_.begin()->first)) {
      waiting_.erase(waiting_.begin());
    }
  }
}

bool Acceptor::Dispatch(uint64_t number) {
  Waiting& waiting = waiting_.at(number);
  char first_byte = 0;
  const ssize_t got = recv(waiting.fd.get(), &first_byte, 1, MSG_PEEK);
  if (got < 0 && errno == EAGAIN) return false;
  Fd fd = std::move(waiting.fd);
  waiting_.erase(number);
  if (got > 0) on_arrival_(std::move(fd), first_byte);
  return true;
}

}  // namespace rankrun
