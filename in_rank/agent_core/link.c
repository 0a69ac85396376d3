#include "in_rank/agent_core/link.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <sys/un.h>
#include <unistd.h>

static int link_fd = -1;
static ino_t link_inode;
// A timer and no eventfd, since setting it cannot write to a file that has taken its number.
static int alarm_fd = -1;
static _Atomic bool is_connected;

static ino_t InodeOf(int fd) {
  struct stat file;
  return fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode) ? file.st_ino : 0;
}

static bool IsIntact(void) { return link_inode != 0 && InodeOf(link_fd) == link_inode; }

// Out of the way of programs that close low descriptors and count on their numbers.
static int MovedUp(int fd) {
  const long half = sysconf(_SC_OPEN_MAX) / 2;
  const int moved = fcntl(fd, F_DUPFD_CLOEXEC, (int)(half < 200 ? half : 200));
  close(fd);
  return moved;
}

static int NewSocket(void) {
  return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

bool OpenLink(void) {
  if (is_connected) return IsIntact();
  if (!IsIntact()) {
    link_inode = InodeOf(link_fd = MovedUp(NewSocket()));
    alarm_fd = -1;
  }
  if (alarm_fd < 0) alarm_fd = MovedUp(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
  return link_inode != 0 && alarm_fd >= 0;
}

int ConnectLink(const char* run_folder) {
  if (!OpenLink()) return -1;
  // By descriptor, since the folder's path may be too long for an address.
  const int folder = open(run_folder, O_PATH | O_CLOEXEC);
  struct sockaddr_un address = {AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/agents", folder);
  is_connected = connect(link_fd, (const struct sockaddr*)&address, sizeof address) == 0;
  close(folder);
  if (!is_connected) return -1;
  // faulthandler writes in small pieces, and would drop those that find no room.
  const struct timeval patience = {.tv_usec = 50000};
  setsockopt(link_fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
  fcntl(link_fd, F_SETFL, 0);
  return link_fd;
}

bool IsLinkConnected(void) { return is_connected && IsIntact(); }

void SendOnLink(const char* message, size_t length) {
  if (IsLinkConnected()) send(link_fd, message, length, MSG_NOSIGNAL | MSG_DONTWAIT);
}

static void SetAlarm(long nanoseconds) {
  timerfd_settime(alarm_fd, 0, &(struct itimerspec){.it_value.tv_nsec = nanoseconds}, NULL);
}

void WakeLink(void) {
  if (IsIntact()) SetAlarm(1);
}

long AwaitLink(int milliseconds, char* questions, size_t room) {
  struct pollfd both[] = {{alarm_fd, POLLIN}, {is_connected ? link_fd : -1, POLLIN}};
  if ((poll(both, 2, milliseconds) < 0 && errno != EINTR) || !IsIntact() ||
      (both[0].revents & ~POLLIN) != 0)
    return -1;
  if (both[0].revents != 0) SetAlarm(0);
  if (both[1].revents == 0) return 0;
  const long length = recv(link_fd, questions, room, MSG_DONTWAIT);
  return length > 0 ? length : -1;
}

void DisownLink(void) {
  if (IsIntact()) {
    const int fresh = NewSocket();
    if (dup3(fresh, link_fd, O_CLOEXEC) < 0) close(link_fd);
    link_inode = InodeOf(link_fd);
    close(fresh);
    close(alarm_fd);
  }
  alarm_fd = -1;
  is_connected = false;
}
