#include "host/process/activity.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/fd.h"
#include "base/files.h"
#include "base/text.h"
#include "host/memory/process_memory.h"
#include "host/process/process.h"

namespace rankrun {
namespace {

constexpr uint32_t kEstablished = 1 << 1;

void AddConnection(const nlmsghdr* message, std::map<uint64_t, TcpConnection>& connections) {
  const auto* socket = static_cast<const inet_diag_msg*>(NLMSG_DATA(message));
  TcpConnection& connection = connections[socket->idiag_inode] = {ntohs(socket->id.idiag_dport)};
  int left = static_cast<int>(message->nlmsg_len - NLMSG_LENGTH(sizeof *socket));
  for (const auto* extra = reinterpret_cast<const rtattr*>(socket + 1); RTA_OK(extra, left);
       extra = RTA_NEXT(extra, left)) {
    if (extra->rta_type != INET_DIAG_INFO) continue;
    tcp_info info{};
    std::memcpy(&info, RTA_DATA(extra), std::min<size_t>(RTA_PAYLOAD(extra), sizeof info));
    connection.transferred = static_cast<Bytes>(info.tcpi_bytes_acked + info.tcpi_bytes_received);
  }
}

void AddFamily(uint8_t family, std::map<uint64_t, TcpConnection>& connections) {
  const Fd kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  const struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request = {{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP},
               {family, IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), 0, kEstablished}};
  if (send(kernel.get(), &request, sizeof request, 0) < 0) return;
  alignas(nlmsghdr) char answer[32 * kKiB];
  for (ssize_t left = 0; (left = recv(kernel.get(), answer, sizeof answer, 0)) > 0;) {
    for (auto* message = reinterpret_cast<nlmsghdr*>(answer); NLMSG_OK(message, left);
         message = NLMSG_NEXT(message, left)) {
      if (message->nlmsg_type != SOCK_DIAG_BY_FAMILY) return;
      AddConnection(message, connections);
    }
  }
}

}  // namespace

Bytes WrittenByMainThread(pid_t pid) {
  return FindAmount(ReadFile(ProcPath(pid, fmt::format("task/{}/io", pid)), 512).value_or(""),
                    "wchar:")
      .value_or(0);
}

Transfers TransfersOf(pid_t pid) {
  const std::string text = ReadFile(ProcPath(pid, "io"), 512).value_or("");
  const auto counter = [&](const char* key) { return FindAmount(text, key).value_or(0); };
  return {counter("rchar:"), counter("wchar:"), counter("read_bytes:"), counter("write_bytes:")};
}

std::set<uint64_t> SocketsOf(pid_t pid) {
  constexpr std::string_view kStart = "socket:[";
  std::set<uint64_t> inodes;
  const std::string folder = ProcPath(pid, "fd/");
  for (const std::string& fd : ListFolder(folder)) {
    const std::string target = ReadLink(folder + fd).value_or("");
    if (!target.starts_with(kStart)) continue;
    inodes.insert(
        ToNumber<uint64_t>(target.substr(kStart.size(), target.size() - kStart.size() - 1))
            .value_or(0));
  }
  return inodes;
}

std::map<uint64_t, TcpConnection> ListTcpConnections() {
  std::map<uint64_t, TcpConnection> connections;
  for (const uint8_t family : {AF_INET, AF_INET6}) AddFamily(family, connections);
  return connections;
}

}  // namespace rankrun
