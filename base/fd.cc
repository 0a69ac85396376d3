#include "base/fd.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

namespace rankrun {

void Fd::Reset(int number) {
  const int saved_errno = errno;
  if (number_ >= 0) close(number_);
  number_ = number;
  errno = saved_errno;
}

Result<Fd> Open(const std::string& path, int flags, mode_t mode) {
  Fd fd(open(path.c_str(), flags | O_CLOEXEC | O_NOCTTY, mode));
  if (!fd) return FailWithErrno("cannot open {}", path);
  return fd;
}

Result<Pipe> MakePipe() {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return FailWithErrno("cannot make a pipe");
  return Pipe{Fd(ends[0]), Fd(ends[1])};
}

Result<std::pair<Fd, Fd>> MakeSocketPair(int type) {
  int ends[2];
  if (socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends) != 0) {
    return FailWithErrno("cannot make a socket pair");
  }
  return std::pair(Fd(ends[0]), Fd(ends[1]));
}

int64_t OpenFileLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int64_t>(limit.rlim_cur);
}

int64_t RaiseOpenFileLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const auto inherited = static_cast<int64_t>(std::exchange(limit.rlim_cur, limit.rlim_max));
  setrlimit(RLIMIT_NOFILE, &limit);
  return inherited;
}

void SetNonBlocking(int fd) { fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK); }

Status WriteAll(int fd, std::string_view data, int patience_ms) {
  while (!data.empty()) {
    const ssize_t written = write(fd, data.data(), data.size());
    if (written >= 0) {
      data.remove_prefix(written);
    } else if (errno == EAGAIN) {  // whoever shares the stream may have made it non-blocking
      pollfd writable{.fd = fd, .events = POLLOUT};
      if (poll(&writable, 1, patience_ms) == 0) return Fail("cannot write: nothing is reading");
    } else if (errno != EINTR) {
      return FailWithErrno("cannot write");
    }
  }
  return kOk;
}

Result<std::string> ReadAll(int fd, size_t limit) {
  std::string text;
  char chunk[16384];
  while (text.size() < limit) {
    const ssize_t got = read(fd, chunk, std::min(sizeof chunk, limit - text.size()));
    if (got == 0) break;
    if (got > 0) {
      text.append(chunk, got);
    } else if (errno != EINTR) {
      return FailWithErrno("cannot read");
    }
  }
  return text;
}

}  // namespace rankrun
