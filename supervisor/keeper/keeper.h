#pragma once

namespace rankrun {

// The name leaves out "rankrun", so that `pkill -9 rankrun` spares those who will clean up.
inline constexpr const char* kKeeperRole = "rr-keeper";

// The main() of a keeper: the subreaper that one rank's processes can never leave. It starts the
// rank in each attempt and signals its tree as told. If the launcher dies, it kills the tree.
int RunKeeper(int socket_fd);

}  // namespace rankrun
