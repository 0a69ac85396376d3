#include "tests/simgpu/nccl/sockets.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/un.h>
#include <unistd.h>

#include <sstream>
#include <vector>

namespace simgpu {
namespace {

// A list of prefixes, of whole names after =, or of those to avoid after ^.
bool Fits(const std::string& name, std::string list) {
  const bool avoids = list.starts_with('^');
  if (avoids) list.erase(0, 1);
  const bool is_exact = list.starts_with('=');
  std::istringstream entries(list.substr(is_exact ? 1 : 0));
  for (std::string entry; std::getline(entries, entry, ',');) {
    if (is_exact ? name == entry : name.starts_with(entry)) return !avoids;
  }
  return avoids;
}

sockaddr_un LocalName(const sockaddr_in& address) {
  sockaddr_un name{AF_UNIX};
  ("simgpu " + AddressText(address)).copy(name.sun_path + 1, sizeof name.sun_path - 1);
  return name;
}

int Listen(const auto& address, int family) {
  const int fd = socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int yes = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  if (bind(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 &&
      listen(fd, SOMAXCONN) == 0)
    return fd;
  close(fd);
  return -1;
}

int Connect(const auto& address, int family) {
  const int fd = socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int yes = 1;
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
  if (TEMP_FAILURE_RETRY(
          connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address)) == 0)
    return fd;
  close(fd);
  return -1;
}

}  // namespace

std::optional<sockaddr_in> OwnAddress() {
  const char* asked = getenv("NCCL_SOCKET_IFNAME");
  const auto choices = asked != nullptr ? std::vector<std::string>{asked}
                                        : std::vector<std::string>{"^docker,lo", "docker", "lo"};
  ifaddrs* interfaces = nullptr;
  getifaddrs(&interfaces);
  std::optional<sockaddr_in> found;
  for (const std::string& choice : choices) {
    for (const ifaddrs* one = interfaces; one != nullptr && !found; one = one->ifa_next) {
      if (one->ifa_addr != nullptr && one->ifa_addr->sa_family == AF_INET &&
          Fits(one->ifa_name, choice))
        found = *reinterpret_cast<const sockaddr_in*>(one->ifa_addr);
    }
  }
  freeifaddrs(interfaces);
  return found;
}

std::optional<sockaddr_in> ResolveAddress(const std::string& text) {
  const size_t colon = text.rfind(':');
  const addrinfo wanted{.ai_family = AF_INET};
  addrinfo* found = nullptr;
  if (getaddrinfo(text.substr(0, colon).c_str(), text.substr(colon + 1).c_str(), &wanted, &found) !=
      0)
    return std::nullopt;
  const sockaddr_in address = *reinterpret_cast<const sockaddr_in*>(found->ai_addr);
  freeaddrinfo(found);
  return address;
}

std::string AddressText(const sockaddr_in& address) {
  char host[INET_ADDRSTRLEN];
  return inet_ntop(AF_INET, &address.sin_addr, host, sizeof host) +
         ("<" + std::to_string(ntohs(address.sin_port)) + ">");
}

int ListenByTcp(sockaddr_in& address) {
  const int fd = Listen(address, AF_INET);
  socklen_t size = sizeof address;
  if (fd >= 0) getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size);
  return fd;
}

int ConnectByTcp(const sockaddr_in& address) { return Connect(address, AF_INET); }
int ListenLocally(const sockaddr_in& address) { return Listen(LocalName(address), AF_UNIX); }
int ConnectLocally(const sockaddr_in& address) { return Connect(LocalName(address), AF_UNIX); }

bool SendAll(int fd, const void* data, size_t bytes) {
  return TEMP_FAILURE_RETRY(send(fd, data, bytes, MSG_NOSIGNAL)) == static_cast<ssize_t>(bytes);
}

bool ReceiveAll(int fd, void* data, size_t bytes) {
  for (size_t at = 0; at < bytes;) {
    const ssize_t got = TEMP_FAILURE_RETRY(recv(fd, static_cast<char*>(data) + at, bytes - at, 0));
    if (got <= 0) return false;
    at += got;
  }
  return true;
}

}  // namespace simgpu
