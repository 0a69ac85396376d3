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
// Read and written by all of its threads, and the children that it has reaped.
Bytes TransferredBy(pid_t pid);

// The same, but of its reads only those that went to a disk.
Bytes WrittenOrFetchedBy(pid_t pid);

// From anywhere: a disk, the page cache, a pipe or /proc.
Bytes ReadBy(pid_t pid);

std::set<uint64_t> SocketsOf(pid_t pid);

struct TcpConnection {
  uint16_t local_port = 0;
  uint16_t remote_port = 0;
  Bytes transferred = 0;
};
// This network namespace's, by inode.
std::map<uint64_t, TcpConnection> ListTcpConnections();

}  // namespace rankrun
