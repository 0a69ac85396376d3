#pragma once

#include "tests/simgpu/cuda/streams.h"
#include "tests/simgpu/nccl/bootstrap.h"

// Never freed, because its work may still be in a stream or a graph.
struct ncclComm {
  // A socket each way. A rank has a link to itself too.
  struct Link {
    int in = -1;
    int out = -1;
    bool is_remote = false;
    sockaddr_in address{};
  };

  int rank = 0;
  int device = simgpu::CurrentDevice();
  simgpu::Meeting meeting;
  int splits = 0;
  std::vector<Link> links;             // by rank
  char* scratch = nullptr;             // for what a reduction receives
  std::shared_ptr<simgpu::Mark> last;  // the end of the last operation
  std::atomic<bool> is_closed = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
};
