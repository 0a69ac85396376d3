#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "base/units.h"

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

// "node7:29400", "[::1]:29400".
std::string FormatEndpoint(const std::string& host, uint16_t port);
bool IsLoopback(const std::string& numeric_host);

std::string HostName();
// Waits for the name service.
Result<std::vector<Address>> LookUpHost(const std::string& host, uint16_t port);
// Those of the interfaces that are up, IPv4 first, without loopback and link-local ones.
std::vector<std::string> OutwardAddresses();
bool BelongsToThisMachine(const Address& address);

// Finding out who has a port reads every process's descriptors.
enum class BusyPort { kNameItsOwner, kIsExpected };

struct Listeners {
  std::vector<Fd> sockets;
  uint16_t port = 0;
};

// A non-blocking listening socket. "::" takes IPv4 too.
Result<Fd> Listen(const Address& address, BusyPort busy = BusyPort::kNameItsOwner);
// For clients that will connect to `host`; port 0 picks a free one. No name is looked up: any host
// but loopback is served on every address.
Result<Listeners> ListenFor(const std::string& host, uint16_t port,
                            BusyPort busy = BusyPort::kNameItsOwner);
// A non-blocking connection without Nagle's delay. Error::number is EAGAIN if none is waiting.
Result<Fd> Accept(int listener_fd);
// Such a connection to `address`. Finish it once it is writable.
Result<Fd> BeginConnecting(const Address& address);
Status FinishConnecting(int socket_fd);
// Makes a connection whose peer has vanished fail after about this long, even if it is idle.
void DetectSilence(int socket_fd, Duration patience);

}  // namespace rankrun
