#include "tests/simgpu/nccl/bootstrap.h"

#include <unistd.h>

#include <cstring>
#include <random>
#include <thread>

#include "tests/simgpu/cuda/context.h"

namespace simgpu {
namespace {

// The defaults of NCCL_SOCKET_RETRY_CNT and NCCL_SOCKET_RETRY_SLEEP_MSEC.
constexpr int kRetries = 34;
constexpr std::chrono::milliseconds kRetrySleep(100);

void HostMeetings(int listener) {
  std::map<size_t, std::map<int, std::pair<int, Card>>> waiting;  // by meeting and rank
  for (;;) {
    const int fd = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    Card card;
    if (!ReceiveAll(fd, &card, sizeof card)) continue;
    auto& present = waiting[card.meeting];
    present[card.rank] = {fd, card};
    if (std::ssize(present) < card.size) continue;
    for (const auto& [rank, guest] : present) {
      for (const auto& [other, peer] : present) SendAll(guest.first, &peer.second, sizeof card);
      close(guest.first);
    }
    waiting.erase(card.meeting);
  }
}

ncclResult_t StartRoot(sockaddr_in& address) {
  const int listener = ListenByTcp(address);
  if (listener < 0)
    return Warn(ncclSystemError, "misc/socket.cc", "Call to bind failed: %s", strerror(errno));
  StartThread("simgpu-root", [listener] { HostMeetings(listener); });
  return ncclSuccess;
}

ncclResult_t MakeMeeting(Meeting& meeting) {
  if (const char* given = getenv("NCCL_COMM_ID")) {
    const std::optional<sockaddr_in> root = ResolveAddress(given);
    meeting.root = root.value_or(sockaddr_in());
    return root ? ncclSuccess
                : Warn(ncclInvalidArgument, "bootstrap.cc",
                       "Invalid NCCL_COMM_ID, please use format: <ipv4>:<port> or [<ipv6>]:<port> "
                       "or <hostname>:<port>");
  }
  meeting.name = std::random_device()() + size_t{1};
  SIMGPU_TRY_NCCL(FindOwnAddress(meeting.root));
  return StartRoot(meeting.root);
}

}  // namespace

ncclResult_t OpenMeeting(const ncclUniqueId& id, int rank, Meeting& meeting) {
  std::memcpy(static_cast<void*>(&meeting), &id, sizeof meeting);
  return meeting.name == 0 && rank == 0 ? StartRoot(meeting.root) : ncclSuccess;
}

ncclResult_t Meet(const Meeting& meeting, Card own, std::vector<Card>& cards) {
  int fd = -1;
  SIMGPU_TRY_NCCL(ConnectWithRetries(meeting.root, fd));
  own.meeting = meeting.name;
  cards.resize(own.size);
  const bool has_met =
      SendAll(fd, &own, sizeof own) && ReceiveAll(fd, cards.data(), cards.size() * sizeof own);
  close(fd);
  return has_met ? ncclSuccess : WarnOfClosedPeer(meeting.root);
}

ncclResult_t FindOwnAddress(sockaddr_in& address) {
  const std::optional<sockaddr_in> found = OwnAddress();
  address = found.value_or(sockaddr_in());
  return found ? ncclSuccess
               : Warn(ncclInvalidUsage, "bootstrap.cc", "Bootstrap : no socket interface found");
}

ncclResult_t ConnectWithRetries(const sockaddr_in& address, int& fd) {
  for (int attempt = 1; (fd = ConnectByTcp(address)) < 0; ++attempt) {
    if (attempt > kRetries) {
      return Warn(ncclRemoteError, "misc/socket.cc",
                  "socketPollConnect: connect to %s returned %s, exceeded error retry count after "
                  "%d attempts",
                  AddressText(address).c_str(), strerror(errno), attempt);
    }
    std::this_thread::sleep_for(attempt * kRetrySleep);
  }
  return ncclSuccess;
}

ncclResult_t WarnOfClosedPeer(const sockaddr_in& address) {
  return Warn(ncclRemoteError, "misc/socket.cc",
              "socketProgress: Connection closed by remote peer %s", AddressText(address).c_str());
}

}  // namespace simgpu

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  simgpu::Meeting meeting;
  SIMGPU_TRY_NCCL(simgpu::MakeMeeting(meeting));
  *id = {};
  std::memcpy(id, &meeting, sizeof meeting);
  return ncclSuccess;
}
