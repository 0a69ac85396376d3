#pragma once

#include <netinet/in.h>

#include <optional>
#include <string>

namespace simgpu {

// This node's, chosen as NCCL chooses: by NCCL_SOCKET_IFNAME, or else any before the loopback.
std::optional<sockaddr_in> OwnAddress();
// From HOST:PORT.
std::optional<sockaddr_in> ResolveAddress(const std::string& text);
// As NCCL's messages have it.
std::string AddressText(const sockaddr_in& address);

// These give -1 on failure. A port of 0 is replaced by the one that was taken.
int ListenByTcp(sockaddr_in& address);
int ConnectByTcp(const sockaddr_in& address);
// Unix sockets, under a name made of the address. They stand in for NVLink and shared memory.
int ListenLocally(const sockaddr_in& address);
int ConnectLocally(const sockaddr_in& address);

bool SendAll(int fd, const void* data, size_t bytes);
bool ReceiveAll(int fd, void* data, size_t bytes);

}  // namespace simgpu
