#pragma once

#include "tests/simgpu/nccl/communicator.h"

namespace simgpu {

// Both ends must agree on it, or the receiver waits for ever.
struct Envelope {
  size_t call = 0;
  size_t bytes = 0;

  bool operator==(const Envelope&) const = default;
};

struct Message {
  int peer = 0;
  Envelope envelope;
  const void* data = nullptr;
};

// What one kernel of NCCL does: it moves all of a group's messages at once, and then reduces.
struct Exchange {
  std::vector<Message> sends;
  std::vector<Message> receives;
  std::vector<Work> reductions;
};

// Runs on a stream. If the exchange cannot end, it returns only once the communicator is aborted.
void RunExchange(ncclComm& communicator, const Exchange& exchange);

}  // namespace simgpu
