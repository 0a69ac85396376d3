#include "host/net/local_socket.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/files.h"

namespace rankrun {
namespace {

Result<Fd> Attach(const std::string& path, int (*call)(int, const sockaddr*, socklen_t)) {
  RANKRUN_ASSIGN(const Fd folder, Open(ParentOf(path), O_PATH | O_DIRECTORY));
  sockaddr_un address{.sun_family = AF_UNIX};
  fmt::format("/proc/self/fd/{}/{}", folder.get(), BaseName(path))
      .copy(address.sun_path, sizeof address.sun_path - 1);
  Fd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd || call(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    return FailWithErrno("cannot use the socket {}", path);
  }
  return fd;
}

}  // namespace

Result<Fd> ListenLocally(const std::string& path) {
  RANKRUN_ASSIGN(Fd fd, Attach(path, bind));
  if (chmod(path.c_str(), 0600) != 0 || listen(fd.get(), SOMAXCONN) != 0)
    return FailWithErrno("cannot listen on {}", path);
  return fd;
}

Result<Fd> ConnectLocally(const std::string& path) { return Attach(path, connect); }

ucred PeerOfLocal(int socket_fd) {
  ucred peer{.uid = static_cast<uid_t>(-1)};
  socklen_t length = sizeof peer;
  getsockopt(socket_fd, SOL_SOCKET, SO_PEERCRED, &peer, &length);
  if (peer.pid == getpid()) peer.pid = 0;  // gVisor gives the asker's own
  return peer;
}

}  // namespace rankrun
