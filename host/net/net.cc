#include "host/net/net.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "base/files.h"
#include "base/text.h"
#include "base/units.h"
#include "host/process/activity.h"
#include "host/process/process.h"

namespace rankrun {
namespace {

void SetOption(int fd, int level, int name, int value) {
  setsockopt(fd, level, name, &value, sizeof value);
}

std::optional<Process> FindSocketHolder(std::string_view inode) {
  for (const pid_t pid : AllPids()) {
    if (SocketsOf(pid).contains(ToNumber<uint64_t>(inode).value_or(0))) return ReadProcess(pid);
  }
  return std::nullopt;
}

struct SocketRow {
  std::string state;
  std::string uid;
  std::string inode;
};

std::vector<SocketRow> SocketsWithPort(uint16_t port) {
  const std::string suffix = fmt::format(":{:04X}", port);
  std::vector<SocketRow> sockets;
  for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    const std::string rows = ReadFile(table, 64 * kMiB).value_or("");
    for (const std::string_view row : Split(rows, '\n')) {
      const std::vector<std::string_view> columns = Words(row);
      if (columns.size() < 10 || !columns[1].ends_with(suffix)) continue;
      if (columns[9] == "0") continue;
      sockets.push_back(
          {std::string(columns[3]), std::string(columns[7]), std::string(columns[9])});
    }
  }
  return sockets;
}

std::string DescribePortOwner(uint16_t port) {
  constexpr std::string_view kListening = "0A";
  std::vector<SocketRow> sockets = SocketsWithPort(port);
  if (sockets.empty()) return "another program";
  const auto listener = std::ranges::find(sockets, kListening, &SocketRow::state);
  const SocketRow& owner = listener != sockets.end() ? *listener : sockets.back();
  const std::optional<Process> holder = FindSocketHolder(owner.inode);
  return holder ? DescribeProcess(*holder) : fmt::format("a process of uid {}", owner.uid);
}

}  // namespace

std::optional<Address> Address::Parse(const std::string& host, uint16_t port) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    return std::nullopt;
  }
  const Address address = From(found->ai_addr, found->ai_addrlen);
  freeaddrinfo(found);
  return address;
}

Address Address::From(const sockaddr* address, socklen_t length) {
  Address copy;
  copy.length_ = std::min<socklen_t>(length, sizeof copy.storage_);
  std::memcpy(&copy.storage_, address, copy.length_);
  return copy;
}

Address Address::LocalOf(int socket_fd) {
  Address address;
  address.length_ = sizeof address.storage_;
  getsockname(socket_fd, reinterpret_cast<sockaddr*>(&address.storage_), &address.length_);
  return address;
}

Address Address::PeerOf(int socket_fd) {
  Address address;
  address.length_ = sizeof address.storage_;
  getpeername(socket_fd, reinterpret_cast<sockaddr*>(&address.storage_), &address.length_);
  return address;
}

std::string Address::host() const {
  constexpr std::string_view kMapped = "::ffff:";
  char text[NI_MAXHOST];
  if (getnameinfo(get(), length_, text, sizeof text, nullptr, 0, NI_NUMERICHOST) != 0) return {};
  const std::string host = text;
  return host.starts_with(kMapped) && Contains(host, ".") ? host.substr(kMapped.size()) : host;
}

uint16_t Address::port() const {
  return ntohs(family() == AF_INET6 ? reinterpret_cast<const sockaddr_in6*>(&storage_)->sin6_port
                                    : reinterpret_cast<const sockaddr_in*>(&storage_)->sin_port);
}

bool Address::is_loopback() const { return IsLoopback(host()); }

std::string FormatEndpoint(const std::string& host, uint16_t port) {
  return Contains(host, ":") ? fmt::format("[{}]:{}", host, port)
                             : fmt::format("{}:{}", host, port);
}

bool IsLoopback(const std::string& numeric_host) {
  return numeric_host == "::1" || numeric_host.starts_with("127.");
}

std::string HostName() {
  char name[HOST_NAME_MAX + 1] = {};
  gethostname(name, HOST_NAME_MAX);
  return name;
}

Result<std::vector<Address>> LookUpHost(const std::string& host, uint16_t port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    return Fail("its name cannot be looked up ({})", gai_strerror(error));
  }
  std::vector<Address> addresses;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    addresses.push_back(Address::From(entry->ai_addr, entry->ai_addrlen));
  }
  freeaddrinfo(found);
  return addresses;
}

std::vector<std::string> OutwardAddresses() {
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return {};
  std::vector<std::string> hosts;
  for (const auto& [family, length] :
       {std::pair(AF_INET, sizeof(sockaddr_in)), std::pair(AF_INET6, sizeof(sockaddr_in6))}) {
    for (const ifaddrs* entry = interfaces; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      const std::string host = Address::From(entry->ifa_addr, length).host();
      if ((entry->ifa_flags & IFF_UP) != 0 && !IsLoopback(host) && !host.starts_with("fe80:")) {
        hosts.push_back(host);
      }
    }
  }
  freeifaddrs(interfaces);
  return hosts;
}

// The interfaces are asked, since with ip_nonlocal_bind every address can be bound.
bool BelongsToThisMachine(const Address& address) {
  const std::string host = address.host();
  if (IsLoopback(host) || host == "0.0.0.0" || host == "::") return true;
  const std::vector<std::string> own = OutwardAddresses();
  return std::ranges::count(own, host) > 0;
}

Result<Fd> Listen(const Address& address, BusyPort busy) {
  Fd fd(socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd) return FailWithErrno("cannot make a socket");
  SetOption(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.family() == AF_INET6) SetOption(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(fd.get(), address.get(), address.length()) == 0 && listen(fd.get(), INT_MAX) == 0) {
    return fd;
  }
  if (errno != EADDRINUSE || busy == BusyPort::kIsExpected) {
    return FailWithErrno("cannot listen on port {}", address.port());
  }
  return Error{
      fmt::format("port {} is in use by {}", address.port(), DescribePortOwner(address.port())),
      EADDRINUSE};
}

static Result<Fd> ListenEverywhere(uint16_t port, BusyPort busy) {
  Result<Fd> both = Listen(*Address::Parse("::", port), busy);
  if (both || both.error().number == EADDRINUSE) return both;
  return Listen(*Address::Parse("0.0.0.0", port), busy);
}

Result<Listeners> ListenFor(const std::string& host, uint16_t port, BusyPort busy) {
  const bool is_localhost = ToLower(host) == "localhost";
  const std::optional<Address> address = Address::Parse(is_localhost ? "127.0.0.1" : host, port);
  for (int tries = 0;; ++tries) {
    Listeners listeners;
    RANKRUN_ASSIGN(Fd first, address && address->is_loopback() ? Listen(*address, busy)
                                                               : ListenEverywhere(port, busy));
    listeners.port = Address::LocalOf(first.get()).port();
    listeners.sockets.push_back(std::move(first));
    if (!is_localhost) return listeners;
    // Clients try ::1 first, so whoever had that port there would get them.
    Result<Fd> second = Listen(*Address::Parse("::1", listeners.port), busy);
    if (second) listeners.sockets.push_back(std::move(*second));
    if (second || second.error().number != EADDRINUSE) return listeners;
    if (port != 0 || tries == 16) return second.error();
  }
}

Result<Fd> BeginConnecting(const Address& address) {
  Fd fd(socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd) return FailWithErrno("cannot make a socket");
  SetOption(fd.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);  // its own port may be one that a host wants
  if (connect(fd.get(), address.get(), address.length()) == 0 || errno == EINPROGRESS) return fd;
  return Error{ToLower(std::strerror(errno)), errno};
}

Status FinishConnecting(int socket_fd) {
  int error = 0;
  socklen_t length = sizeof error;
  getsockopt(socket_fd, SOL_SOCKET, SO_ERROR, &error, &length);
  // Dialling a free port of one's own machine can pick that very port, and connect to itself.
  const Address local = Address::LocalOf(socket_fd);
  const Address peer = Address::PeerOf(socket_fd);
  if (error == 0 && local.port() == peer.port() && local.host() == peer.host()) {
    error = ECONNREFUSED;
  }
  if (error == 0) return kOk;
  return Error{ToLower(std::strerror(error)), error};
}

void DetectSilence(int socket_fd, Duration patience) {
  const int third = std::clamp(static_cast<int>(ToSeconds(patience) / 3), 1, 600);
  SetOption(socket_fd, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(socket_fd, IPPROTO_TCP, TCP_KEEPIDLE, third);
  SetOption(socket_fd, IPPROTO_TCP, TCP_KEEPINTVL, third);
  SetOption(socket_fd, IPPROTO_TCP, TCP_KEEPCNT, 2);
}

Result<Fd> Accept(int listener_fd) {
  Fd fd(accept4(listener_fd, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!fd) return FailWithErrno("cannot accept a connection");
  SetOption(fd.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  return fd;
}

}  // namespace rankrun
