#pragma once

#include <vector>

#include "tests/simgpu/nccl/sockets.h"
#include "tests/simgpu/nccl/warnings.h"

#define SIMGPU_TRY_NCCL(call) \
  if (const ncclResult_t failure = (call); failure != ncclSuccess) return failure

// As in NCCL, an id is the address of a thread in the process that made it. Ranks meet there.
namespace simgpu {

struct Meeting {
  sockaddr_in root{};
  size_t name = 0;
};

// What a rank tells the others.
struct Card {
  size_t meeting = 0;
  int rank = 0;
  int size = 0;
  size_t host = 0;
  int gpu = 0;
  sockaddr_in address{};
  int color = 0;
  int key = 0;
  bool wants_keepalives = false;
};

// Under NCCL_COMM_ID every rank makes the same id, and rank 0 starts the thread only here.
ncclResult_t OpenMeeting(const ncclUniqueId& id, int rank, Meeting& meeting);
// Gives the cards by rank. It waits for a missing rank for ever.
ncclResult_t Meet(const Meeting& meeting, Card own, std::vector<Card>& cards);

ncclResult_t FindOwnAddress(sockaddr_in& address);
ncclResult_t ConnectWithRetries(const sockaddr_in& address, int& fd);
ncclResult_t WarnOfClosedPeer(const sockaddr_in& address);

}  // namespace simgpu
