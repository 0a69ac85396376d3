#include "tests/simgpu/nccl/communicator.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include "tests/simgpu/cuda/memory.h"

namespace simgpu {
namespace {

constexpr size_t kScratchBytes = size_t{64} << 30;
constexpr int kKeepalives = -1;  // in place of the rank that a connection begins with

std::atomic<bool> sends_keepalives = false;

// From 2.24, NCCL's RAS thread sends each ring neighbour 60 bytes a second over TCP, on one node
// too, whatever the GPUs do (src/ras/ras_internal.h).
bool WantsKeepalives() {
  const char* enabled = getenv("NCCL_RAS_ENABLE");
  return !sends_keepalives && NcclVersion() >= NCCL_VERSION(2, 24, 0) &&
         (enabled == nullptr || std::strcmp(enabled, "0") != 0);
}

void SendKeepalives(const std::vector<int>& neighbours) {
  for (char message[60] = {};; std::this_thread::sleep_for(std::chrono::seconds(1))) {
    for (const int fd : neighbours) {
      while (recv(fd, message, sizeof message, MSG_DONTWAIT) > 0) continue;
      send(fd, message, sizeof message, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
  }
}

size_t HostHash() {
  char name[256] = {};
  gethostname(name, sizeof name - 1);
  const char* given = getenv("NCCL_HOSTID");
  return std::hash<std::string>()(given != nullptr ? given : name);
}

class Listeners {
 public:
  explicit Listeners(sockaddr_in& address)
      : fds_{{ListenByTcp(address), POLLIN}, {ListenLocally(address), POLLIN}} {}
  Listeners(const Listeners&) = delete;
  ~Listeners() {
    for (const pollfd& one : fds_) close(one.fd);
  }

  int Accept() {
    TEMP_FAILURE_RETRY(poll(fds_, 2, -1));
    return accept4(fds_[fds_[0].revents != 0 ? 0 : 1].fd, nullptr, nullptr, SOCK_CLOEXEC);
  }

 private:
  pollfd fds_[2];
};

ncclResult_t RefuseSharedGpu(const std::vector<Card>& members, int rank) {
  for (int one = 0; one < std::ssize(members); ++one) {
    if (one == rank || members[one].host != members[rank].host ||
        members[one].gpu != members[rank].gpu)
      continue;
    if (NcclVersion() >= NCCL_VERSION(2, 30, 0)) {
      return Warn(ncclInvalidUsage, "init.cc",
                  "Multiple Ranks are using the same GPU/Partition. Set "
                  "NCCL_MULTI_RANK_GPU_ENABLE=1 to enable this configuration.");
    }
    return Warn(ncclInvalidUsage, "init.cc",
                "Duplicate GPU detected : rank %d and rank %d both on CUDA device %x", rank, one,
                (kFirstPciBus + members[rank].gpu) << 12);
  }
  return ncclSuccess;
}

ncclResult_t LinkUp(const std::vector<Card>& members, Listeners& listeners, ncclComm& made) {
  for (const Card& peer : members) {
    ncclComm::Link& link = made.links.emplace_back();
    link.address = peer.address;
    link.is_remote = peer.host != members[made.rank].host;
    if (!link.is_remote) link.out = ConnectLocally(peer.address);
    if (link.out < 0) SIMGPU_TRY_NCCL(ConnectWithRetries(peer.address, link.out));
    SendAll(link.out, &made.rank, sizeof made.rank);
  }
  std::vector<int> neighbours;
  if (members.size() > 1 && std::all_of(members.begin(), members.end(),
                                        [](const Card& one) { return one.wants_keepalives; })) {
    const Card& next = members[(made.rank + 1) % members.size()];
    SIMGPU_TRY_NCCL(ConnectWithRetries(next.address, neighbours.emplace_back()));
    SendAll(neighbours[0], &kKeepalives, sizeof kKeepalives);
  }
  for (size_t missing = members.size() + neighbours.size(); missing > 0; --missing) {
    const int fd = listeners.Accept();
    int peer = 0;
    if (!ReceiveAll(fd, &peer, sizeof peer)) return WarnOfClosedPeer(made.meeting.root);
    (peer == kKeepalives ? neighbours.emplace_back() : made.links.at(peer).in) = fd;
  }
  if (!neighbours.empty() && !sends_keepalives.exchange(true))
    StartThread("simgpu-ras", [neighbours] { SendKeepalives(neighbours); });
  return ncclSuccess;
}

// All ranks meet, and those of one color become a communicator, in the order of their keys.
ncclResult_t Form(Meeting meeting, Card own, ncclComm_t* communicator) {
  *communicator = nullptr;
  SIMGPU_TRY_NCCL(CheckCuda(UseContext()));
  SIMGPU_TRY_NCCL(FindOwnAddress(own.address));
  Listeners listeners(own.address);
  own.host = HostHash();
  own.gpu = CurrentGpu();
  own.wants_keepalives = WantsKeepalives();
  std::vector<Card> members;
  SIMGPU_TRY_NCCL(Meet(meeting, own, members));
  if (own.color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  std::erase_if(members, [&](const Card& one) { return one.color != own.color; });
  std::stable_sort(members.begin(), members.end(),
                   [](const Card& one, const Card& other) { return one.key < other.key; });
  const int rank =
      static_cast<int>(std::find_if(members.begin(), members.end(),
                                    [&](const Card& one) { return one.rank == own.rank; }) -
                       members.begin());
  SIMGPU_TRY_NCCL(RefuseSharedGpu(members, rank));
  meeting.name = std::hash<std::string>()(std::to_string(meeting.name) + std::to_string(own.color));
  *communicator =
      new ncclComm{.rank = rank, .meeting = meeting, .scratch = ReserveAddresses(kScratchBytes)};
  return LinkUp(members, listeners, **communicator);
}

}  // namespace
}  // namespace simgpu

using namespace simgpu;

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int size, ncclUniqueId id, int rank) {
  if (rank < 0 || rank >= size)
    return Warn(ncclInvalidArgument, "init.cc", "Invalid rank requested : %d/%d", rank, size);
  Meeting meeting;
  SIMGPU_TRY_NCCL(OpenMeeting(id, rank, meeting));
  return Form(meeting, {.rank = rank, .size = size}, communicator);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* /*config*/) {
  return ncclCommInitRank(communicator, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* communicator,
                           ncclConfig_t* /*config*/) {
  const int size = static_cast<int>(parent->links.size());
  return Form({parent->meeting.root, parent->meeting.name + ++parent->splits},
              {.rank = parent->rank, .size = size, .color = color, .key = key}, communicator);
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  if (communicator == nullptr || communicator->is_closed.exchange(true)) return ncclSuccess;
  // Not close, because a stream may be polling them.
  for (const ncclComm::Link& link : communicator->links) {
    shutdown(link.in, SHUT_RDWR);
    shutdown(link.out, SHUT_RDWR);
  }
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
  return communicator != nullptr ? CheckCuda(AwaitMark(communicator->last)) : ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  SIMGPU_TRY_NCCL(ncclCommFinalize(communicator));
  return ncclCommAbort(communicator);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* error) {
  *error = communicator != nullptr ? communicator->error.load() : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t communicator, int* size) {
  if (communicator == nullptr) return ncclInvalidArgument;
  *size = static_cast<int>(communicator->links.size());
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t communicator, int* rank) {
  if (communicator == nullptr) return ncclInvalidArgument;
  *rank = communicator->rank;
  return ncclSuccess;
}
