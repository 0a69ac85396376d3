#pragma once

// What a process can be seen to do from outside. All are running totals.

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <set>

#include "base/units.h"

namespace rankrun {

// By its main thread alone, to files, pipes and terminals. So a library's own threads add nothing.
Bytes WrittenByMainThread(pid_t pid);
// Of all of its threads, and the children that it has reaped.
struct Transfers {
  Bytes read = 0;  // from anywhere: a disk, the page cache, a pipe or /proc
  Bytes written = 0;
  Bytes from_disk = 0;
  Bytes to_disk = 0;

  Bytes total() const { return read + written + from_disk + to_disk; }
};

Transfers TransfersOf(pid_t pid);

std::set<uint64_t> SocketsOf(pid_t pid);

struct TcpConnection {
  uint16_t remote_port = 0;
  Bytes transferred = 0;
};
// This network namespace's, by inode.
std::map<uint64_t, TcpConnection> ListTcpConnections();

}  // namespace rankrun
