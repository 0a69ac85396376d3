#pragma once

// Unix sockets in a folder, however long its path is.

#include <sys/socket.h>

#include <string>

#include "base/fd.h"

namespace rankrun {

// Non-blocking, and with mode 0600.
Result<Fd> ListenLocally(const std::string& path);
// Non-blocking.
Result<Fd> ConnectLocally(const std::string& path);
// The pid is 0 if it is not known.
ucred PeerOfLocal(int socket_fd);

}  // namespace rankrun
