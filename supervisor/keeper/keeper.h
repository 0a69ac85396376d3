#pragma once

#include <sys/types.h>

#include <vector>

namespace rankrun {

// The name leaves out "rankrun", so that `pkill -9 rankrun` spares those who will clean up.
inline constexpr const char* kKeeperRole = "rr-keeper";

// A child that the keeper comes with, from python/warm_start.py. It becomes the first rank.
struct WaitingRank {
  pid_t pid = 0;
  int gate_fd = -1;
};

// The main() of a keeper: the subreaper that one rank's processes can never leave. It starts the
// rank in each attempt and signals its tree as told. If the launcher dies, it kills the tree.
int RunKeeper(int socket_fd, std::vector<int> fds_for_rank, WaitingRank waiting = {});

}  // namespace rankrun
