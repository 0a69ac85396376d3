#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>

#include "base/fd.h"

namespace rankrun {

// An IPv4 or IPv6 address and a port.
class Address {
 public:
  // Numeric text only: no name is looked up.
  static std::optional<Address> Parse(const std::string& host, uint16_t port);
  static Address From(const sockaddr* address, socklen_t length);
  static Address LocalOf(int socket_fd);
  static Address PeerOf(int socket_fd);

  // An IPv4 address carried in IPv6 reads as plain IPv4.
  std::string host() const;
  uint16_t port() const;
  bool is_loopback() const;
  int family() const { return storage_.ss_family; }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t length() const { return length_; }

 private:
  sockaddr_storage storage_{};
  socklen_t length_ = 0;
};

std::string HostName();

// A non-blocking listening socket. "::" takes IPv4 too. A busy port's error names its owner.
Result<Fd> Listen(const Address& address);
// On every address of this machine, with or without IPv6.
Result<Fd> ListenEverywhere(uint16_t port);
// A non-blocking connection without Nagle's delay. Error::number is EAGAIN if none is waiting.
Result<Fd> Accept(int listener_fd);

}  // namespace rankrun
