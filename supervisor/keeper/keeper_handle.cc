#include "supervisor/keeper/keeper_handle.h"

#include <poll.h>
#include <sys/socket.h>

namespace rankrun {

namespace {

// Longer than a keeper tries to freeze a tree.
constexpr int kKeeperPatienceMs = 3000;

}  // namespace

Fd KeeperHandle::Ask(KeeperMessage order, const Json& body) const {
  Result<std::pair<Fd, Fd>> sockets = MakeSocketPair(SOCK_STREAM);
  if (!sockets) return {};
  auto& [own, keepers] = *sockets;
  if (const auto open = channel.lock(); !open || !open->Send(order, body, {keepers.get()}))
    return {};
  keepers.Reset();
  pollfd answer{.fd = own.get(), .events = POLLIN};
  char done = 0;
  poll(&answer, 1, kKeeperPatienceMs);
  return recv(own.get(), &done, 1, MSG_DONTWAIT) == 1 ? std::move(own) : Fd();
}

Fd KeeperHandle::Freeze() const { return Ask(KeeperMessage::kFreeze, {}); }

bool KeeperHandle::SignalMainThread(pid_t pid, int signal) const {
  return static_cast<bool>(
      Ask(KeeperMessage::kSignalMainThread, Json::Object{{"pid", pid}, {"signal", signal}}));
}

}  // namespace rankrun
