#include "supervisor/keeper/channel.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/text.h"
#include "base/units.h"

namespace rankrun {
namespace {

constexpr size_t kLargestMessage = 32 * kKiB;
constexpr size_t kMostFds = 4;

struct FdSpace {
  alignas(cmsghdr) char bytes[CMSG_SPACE(kMostFds * sizeof(int))] = {};
};

}  // namespace

Status Channel::Send(KeeperMessage type, const Json& body, const std::vector<int>& fds) const {
  std::string bytes = static_cast<char>(type) + body.Compact();
  iovec data{bytes.data(), bytes.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  FdSpace space;
  if (!fds.empty()) {
    const size_t length = std::min(fds.size(), kMostFds) * sizeof(int);
    message.msg_control = space.bytes;
    message.msg_controllen = CMSG_SPACE(length);
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    *header = {.cmsg_len = CMSG_LEN(length), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(header), fds.data(), length);
  }
  if (sendmsg(fd(), &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
    return FailWithErrno("cannot reach its keeper");
  }
  return kOk;
}

std::optional<Envelope> Channel::Receive() {
  char bytes[kLargestMessage];
  iovec data{bytes, sizeof bytes};
  FdSpace space;
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = space.bytes,
                 .msg_controllen = sizeof space.bytes};
  ssize_t length = recvmsg(fd(), &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  // A peer that died with unread messages shows as a reset, ahead of what it had sent.
  if (length < 0 && errno == ECONNRESET) {
    length = recvmsg(fd(), &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  }
  if (length <= 0) {
    closed_ = length == 0 || errno != EAGAIN;
    return std::nullopt;
  }
  Envelope envelope{static_cast<KeeperMessage>(bytes[0]),
                    Json::Parse({bytes + 1, static_cast<size_t>(length - 1)}).value_or({})};
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message)) {
    for (size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
      int received = -1;
      std::memcpy(&received, CMSG_DATA(header) + at, sizeof received);
      envelope.fds.emplace_back(received);
    }
  }
  return envelope;
}

Result<Fd> PackWordLists(const std::vector<std::vector<std::string>>& lists) {
  std::string bytes;
  for (const std::vector<std::string>& list : lists) {
    bytes.append(std::to_string(list.size())).push_back('\0');
    for (const std::string& word : list) bytes.append(word).push_back('\0');
  }
  Fd file(memfd_create("rankrun-command", MFD_CLOEXEC));
  if (!file) return FailWithErrno("cannot make a memory file");
  RANKRUN_TRY(WriteAll(file.get(), bytes));
  lseek(file.get(), 0, SEEK_SET);
  return file;
}

std::vector<std::vector<std::string>> UnpackWordLists(const Fd& file) {
  const std::string bytes = ReadAll(file.get(), SIZE_MAX).value_or("");
  const std::vector<std::string_view> words = Split(bytes, '\0');
  std::vector<std::vector<std::string>> lists;
  for (auto next = words.begin(); next != words.end();) {
    const std::optional<int> count = ToNumber<int>(*next++);
    if (!count || *count > words.end() - next) break;
    lists.emplace_back(next, next + *count);
    next += *count;
  }
  return lists;
}

}  // namespace rankrun
