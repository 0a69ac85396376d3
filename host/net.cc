#include "host/net.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "base/files.h"
#include "base/text.h"
#include "base/units.h"
#include "host/process.h"

namespace rankrun {
namespace {

void SetOption(int fd, int level, int name, int value) {
  setsockopt(fd, level, name, &value, sizeof value);
}

std::optional<Process> FindSocketHolder(std::string_view inode) {
  const std::string wanted = fmt::format("socket:[{}]", inode);
  for (const pid_t pid : AllPids()) {
    const std::string folder = ProcPath(pid, "fd/");
    for (const std::string& fd : ListFolder(folder)) {
      if (ReadLink(folder + fd).value_or("") == wanted) return ReadProcess(pid);
    }
  }
  return std::nullopt;
}

std::string DescribePortOwner(uint16_t port) {
  constexpr std::string_view kListening = "0A";
  const std::string suffix = fmt::format(":{:04X}", port);
  std::string owner = "another program";
  for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    const std::string rows = ReadFile(table, 64 * kMiB).value_or("");
    for (const std::string_view row : Split(rows, '\n')) {
      const std::vector<std::string_view> columns = Words(row);
      if (columns.size() < 10 || !columns[1].ends_with(suffix) || columns[9] == "0") continue;
      const std::optional<Process> holder = FindSocketHolder(columns[9]);
      owner = holder ? DescribeProcess(*holder) : fmt::format("a process of uid {}", columns[7]);
      if (columns[3] == kListening) return owner;
    }
  }
  return owner;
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

bool Address::is_loopback() const {
  const std::string text = host();
  return text == "::1" || text.starts_with("127.");
}

std::string HostName() {
  char name[HOST_NAME_MAX + 1] = {};
  gethostname(name, HOST_NAME_MAX);
  return name;
}

Result<Fd> Listen(const Address& address) {
  Fd fd(socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd) return FailWithErrno("cannot make a socket");
  SetOption(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.family() == AF_INET6) SetOption(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(fd.get(), address.get(), address.length()) == 0 && listen(fd.get(), INT_MAX) == 0) {
    return fd;
  }
  if (errno != EADDRINUSE) return FailWithErrno("cannot listen on port {}", address.port());
  return Error{
      fmt::format("port {} is in use by {}", address.port(), DescribePortOwner(address.port())),
      EADDRINUSE};
}

Result<Fd> ListenEverywhere(uint16_t port) {
  Result<Fd> both = Listen(*Address::Parse("::", port));
  if (both || both.error().number == EADDRINUSE) return both;
  return Listen(*Address::Parse("0.0.0.0", port));
}

Result<Fd> Accept(int listener_fd) {
  Fd fd(accept4(listener_fd, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!fd) return FailWithErrno("cannot accept a connection");
  SetOption(fd.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  return fd;
}

}  // namespace rankrun
