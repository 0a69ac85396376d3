#include "in_rank/journal/saves.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "in_rank/journal/interpose.h"
#include "in_rank/journal/recorder.h"
#include "in_rank/journal/save_format.h"

enum {
  kMostDescriptors = 65536,
  kDeepestFolder = 8,
  kMostSizeChange = 256,  // between two whole saves, as numbers in them get longer
  kSecondsForAnswer = 5,  // a launcher that is frozen must not freeze the job
  kMillisecondsBetweenSteps = 20,
  kLongestName = sizeof((struct SaveRecord*)0)->path
};

static char folder[kLongestPath];
static struct sockaddr_un address = {AF_UNIX};
// By descriptor. The pid tells a file from one that a child of fork or vfork has inherited.
static pid_t writers[kMostDescriptors];
static bool drops_old_at_close[kMostDescriptors];
static bool has_sent_enough_reads;
static pid_t training_pid, training_thread;
static int urgent_steps = 3;
static int status_at_write;

void ReadSavesSetting(void) {
  const char* given_folder = getenv(SAVES_FOLDER_VARIABLE);
  const char* name = getenv(SAVES_SOCKET_VARIABLE);
  if (given_folder == NULL || strlen(given_folder) >= sizeof folder || name == NULL ||
      strlen(name) >= sizeof address.sun_path - 1)
    return;
  stpcpy(address.sun_path + 1, name);
  stpcpy(folder, given_folder);
}

static bool IsWatching(void) { return folder[0] != '\0' && IsRecording(); }

static int Connect(void) {
  const long link = syscall(SYS_socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (link < 0 || syscall(SYS_connect, link, &address, sizeof address) == 0) return (int)link;
  syscall(SYS_close, link);
  return -1;
}

static void Send(int link, struct SaveRecord* record) {
  const char* rank = getenv("RANK");
  const int64_t* steps = SharedSteps();
  record->steps = steps != NULL ? *steps : 0;
  record->pid = getpid();
  record->thread = (int32_t)syscall(SYS_gettid);
  record->owner = training_pid != 0 ? training_pid : rank != NULL ? -1 - atoi(rank) : 0;  // NOLINT
  if (record->thread != training_thread) record->flags |= kSaveInBackground;
  if (record->op != kSaveStep) urgent_steps = 3;
  struct pollfd room = {link, POLLOUT};
  struct timespec patience = {kSecondsForAnswer};
  while (syscall(SYS_sendto, link, record, sizeof *record, MSG_NOSIGNAL, NULL, 0) < 0 &&
         errno == EAGAIN && syscall(SYS_ppoll, &room, 1, &patience, NULL, 0) != 0) {
  }
}

static void SendAlone(struct SaveRecord* record) {
  const int link = Connect();
  if (link < 0) return;
  Send(link, record);
  syscall(SYS_close, link);
}

// Returns 0 if a handler has run for a signal that stops the job. That handler may be about to
// raise, and then a checkpoint would be emptied and never written.
static char Ask(int link, struct SaveRecord* record) {
  sigset_t all, own;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &own);
  Send(link, record);
  struct timespec patience = {kSecondsForAnswer};
  bool is_held = false, was_signalled = false;
  char answer = kSaveHold;
  while (answer == kSaveHold) {
    struct pollfd wait = {link, POLLIN};
    if (syscall(SYS_ppoll, &wait, 1, is_held ? NULL : &patience, &own, _NSIG / 8) < 0 &&
        errno == EINTR) {
      was_signalled = true;
      continue;
    }
    if (syscall(SYS_recvfrom, link, &answer, 1, 0, NULL, NULL) != 1) answer = kSaveGoOn;
    is_held |= answer == kSaveHold;
  }
  pthread_sigmask(SIG_SETMASK, &own, NULL);
  return is_held && was_signalled && (record->flags & (kSaveReplaces | kSaveRemoves)) != 0 ? (char)0
                                                                                           : answer;
}

// The kernel's name for it, whatever link or relative path the program took there.
static bool NameBelowFolder(long fd, const char* suffix, char* name) {
  char link[48] = "/proc/self/fd/";
  *PutNumber(link + strlen(link), (uint64_t)fd) = '\0';
  char path[2 * kLongestPath + NAME_MAX + 2];
  const long length = syscall(SYS_readlinkat, AT_FDCWD, link, path, 2 * kLongestPath);
  path[length > 0 ? length : 0] = '\0';
  if (*suffix != '\0') strncat(strncat(path, "/", 2), suffix, NAME_MAX);
  *name = '\0';
  if (strncmp(path, folder, strlen(folder)) == 0)
    strncat(name, path + strlen(folder), kLongestName - 2);
  return *name != '\0';
}

// For a path that may not exist. `facts` are zero then.
static bool Locate(int base, const char* volatile path, int flags, char* name, struct stat* facts) {
  *facts = (struct stat){0};
  *name = '\0';
  if (path == NULL) return false;
  char parent[2 * kLongestPath] = "./";
  const char* last = "";
  long fd = syscall(SYS_openat, base, path, O_PATH | O_CLOEXEC | flags);
  if (fd < 0 && errno == ENOENT && strlen(path) < sizeof parent - 2) {
    char* end = stpcpy(parent + (*path == '/' ? 0 : 2), path);
    while (end > parent + 1 && end[-1] == '/') *--end = '\0';
    char* slash = strrchr(parent, '/');
    *slash = '\0';
    last = slash + 1;
    fd = syscall(SYS_openat, base, parent, O_PATH | O_CLOEXEC);
  }
  if (fd < 0) return false;
  const bool is_below = NameBelowFolder(fd, last, name);
  if (is_below && *last == '\0') fstat((int)fd, facts);
  syscall(SYS_close, fd);
  return is_below;
}

static bool HasData(const struct stat* facts) {
  return S_ISREG(facts->st_mode) && facts->st_size > 0;
}

static void NameOld(const char* name, char* path, char* old) {
  stpcpy(stpcpy(path, folder), name);
  const char* last = strrchr(path, '/') + 1;
  stpcpy(stpcpy(stpcpy(mempcpy(old, path, (size_t)(last - path)), "."), last), KEPT_SAVE_ENDING);
}

// What a failed write has left must not take the place of a whole one.
static void KeepOld(struct Change* change, const struct SaveRecord* question) {
  char path[kLongestPath + kLongestName], old[sizeof path + sizeof KEPT_SAVE_ENDING];
  NameOld(question->path, path, old);
  struct stat facts;
  if (stat(old, &facts) == 0 && question->size < facts.st_size / 10 * 9) return;
  if (stat(path, &facts) != 0 || syscall(SYS_renameat2, AT_FDCWD, path, AT_FDCWD, old, 0) != 0)
    return;
  change->flags |= kSaveKeptOld;
  change->old_mode = (int)(facts.st_mode & 07777);
  stpcpy(change->name, question->path);
}

static void UndoKeepOld(const struct Change* change) {
  char path[kLongestPath + kLongestName], old[sizeof path + sizeof KEPT_SAVE_ENDING];
  NameOld(change->name, path, old);
  syscall(SYS_renameat2, AT_FDCWD, old, AT_FDCWD, path, 0);
}

static bool MayChange(struct Change* change, struct SaveRecord* question, int saved_errno) {
  *change = (struct Change){Connect(), question->flags};
  char answer = change->link >= 0 ? Ask(change->link, question) : (char)kSaveGoOn;
  if (answer == 0) Send(change->link, &(struct SaveRecord){kSaveFailed});
  if (answer == kSaveKeepOld || answer == kSaveKeepBriefly) {
    KeepOld(change, question);
    if (answer == kSaveKeepBriefly) change->flags |= kSaveKeptBriefly;
    answer = kSaveGoOn;
  }
  if (answer != kSaveGoOn) syscall(SYS_close, change->link);
  errno = answer == kSaveGoOn ? saved_errno : answer == kSaveRefused ? EROFS : EINTR;
  return answer == kSaveGoOn;
}

// A new file in its place must be the same to everyone: with no second name, and the same owner.
static int64_t RoomToKeep(const char* name, const struct stat* facts, int flags) {
  char path[kLongestPath + kLongestName];
  stpcpy(stpcpy(path, folder), name);
  struct statfs disk;
  if ((flags & O_CREAT) == 0 || facts->st_nlink != 1 || facts->st_uid != geteuid() ||
      access(path, W_OK) != 0 || statfs(path, &disk) != 0)
    return -1;
  return (int64_t)disk.f_bavail * disk.f_bsize;
}

// What is appended to is a log.
static bool Writes(int flags) {
  return ((flags & O_ACCMODE) == O_WRONLY || (flags & (O_CREAT | O_TRUNC)) != 0) &&
         (flags & (O_APPEND | O_PATH | O_DIRECTORY)) == 0;
}

__attribute__((noinline)) static bool AskToOpen(struct Change* change, int base, const char* path,
                                                int flags) {
  const int saved_errno = errno;
  struct SaveRecord question = {kSaveAsks, kSaveOpens};
  struct stat facts;
  const bool is_below = Locate(base, path, 0, question.path, &facts);
  errno = saved_errno;
  // Without O_TRUNC, a file that is opened for both is a database or a lock, or is being loaded.
  const bool keeps = (flags & O_EXCL) != 0 || (flags & (O_ACCMODE | O_TRUNC)) == O_RDWR;
  if (!is_below || (facts.st_mode != 0 && (keeps || !S_ISREG(facts.st_mode)))) return true;
  if (HasData(&facts)) question.flags |= kSaveReplaces;
  if ((flags & O_TRUNC) != 0) question.flags |= kSaveTruncates;
  question.size = facts.st_size;
  if (HasData(&facts) && (flags & O_TRUNC) != 0)
    question.room = RoomToKeep(question.path, &facts, flags);
  return MayChange(change, &question, saved_errno);
}

// The agent calls this in a process that makes batches only to check them.
EXPORT void rankrun_exit_at_write(int status) { status_at_write = status; }

bool MayOpen(struct Change* change, int base, const char* path, int flags) {
  if (status_at_write != 0 && (flags & (O_WRONLY | O_RDWR | O_CREAT)) != 0 &&
      strcmp(path, "/dev/null") != 0)
    _exit(status_at_write);
  change->link = -1;
  return !Writes(flags) || !IsWatching() || AskToOpen(change, base, path, flags);
}

__attribute__((noinline)) static void ReportOpening(const struct Change* change, int fd) {
  struct SaveRecord record = {kSaveRead, .fd = fd};
  struct stat facts;
  const bool is_below = fd >= 0 && NameBelowFolder(fd, "", record.path) && fstat(fd, &facts) == 0;
  if (change->link >= 0) {
    record.op = is_below && fd < kMostDescriptors ? kSaveOpened : kSaveFailed;
    record.flags = change->flags;
    record.inode = is_below ? facts.st_ino : 0;
    if (record.op == kSaveOpened) {
      writers[fd] = getpid();
      drops_old_at_close[fd] = (change->flags & kSaveKeptBriefly) != 0;
    }
    if ((change->flags & kSaveKeptOld) != 0 && fchmod(fd, (mode_t)change->old_mode) != 0 && fd < 0)
      UndoKeepOld(change);
    Send(change->link, &record);
    syscall(SYS_close, change->link);
  } else if (is_below && S_ISREG(facts.st_mode)) {
    record.size = facts.st_size;
    const int link = Connect();
    if (link < 0) return;
    has_sent_enough_reads = Ask(link, &record) == kSaveEnoughReads;
    syscall(SYS_close, link);
  }
}

int NoteOpened(struct Change* change, int fd, int flags) {
  const bool reads = (flags & O_ACCMODE) != O_WRONLY && (flags & (O_PATH | O_APPEND)) == 0;
  if (change->link < 0 && (fd < 0 || !reads || has_sent_enough_reads || !IsWatching())) return fd;
  const int saved_errno = errno;
  ReportOpening(change, fd);
  errno = saved_errno;
  return fd;
}

bool IsBeingWritten(int fd) {
  return folder[0] != '\0' && fd >= 0 && fd < kMostDescriptors && writers[fd] != 0 &&
         __atomic_compare_exchange_n(&writers[fd], &(pid_t){getpid()}, 0, false, __ATOMIC_RELAXED,
                                     __ATOMIC_RELAXED);
}

void NoteClosing(struct Closing* closing, int fd) {
  const int saved_errno = errno;
  struct stat facts = {0};
  fstat(fd, &facts);
  *closing = (struct Closing){facts.st_ino, facts.st_size};
  if (drops_old_at_close[fd]) NameBelowFolder(fd, "", closing->name);
  errno = saved_errno;
}

// Before the script goes on, so that it never finds the old file in its folder.
static void DropOldIfAsLong(const char* name, long size) {
  char path[kLongestPath + kLongestName], old[sizeof path + sizeof KEPT_SAVE_ENDING];
  NameOld(name, path, old);
  struct stat facts;
  if (stat(old, &facts) == 0 && size > 16L * kMostSizeChange &&
      labs(size - facts.st_size) <= kMostSizeChange)
    syscall(SYS_unlinkat, AT_FDCWD, old, 0);
}

void NoteClosed(const struct Closing* closing, bool is_written) {
  const int saved_errno = errno;
  if (is_written && closing->name[0] != '\0') DropOldIfAsLong(closing->name, closing->size);
  SendAlone(&(struct SaveRecord){kSaveClosed, .inode = closing->inode,
                                 .size = is_written ? closing->size : -1});
  errno = saved_errno;
}

__attribute__((noinline)) static bool AskToRelink(struct Change* change, int from_base,
                                                  const char* from, int to_base, const char* to) {
  const int saved_errno = errno;
  struct SaveRecord question = {kSaveAsks};
  struct stat source, target;
  const bool takes = Locate(from_base, from, O_NOFOLLOW, question.from, &source);
  const bool makes = Locate(to_base, to, O_NOFOLLOW, question.path, &target);
  errno = saved_errno;
  if (takes ? source.st_mode == 0 : !makes || (from == NULL && target.st_mode != 0)) return true;
  if (to == NULL) {
    stpcpy(question.path, question.from);
    question.flags = kSaveRemoves;
  } else if (HasData(&target)) {
    question.flags = kSaveReplaces;
  }
  return MayChange(change, &question, saved_errno);
}

bool MayRelink(struct Change* change, int from_base, const char* from, int to_base,
               const char* to) {
  if (status_at_write != 0 && (from != NULL || faccessat(to_base, to, F_OK, 0) != 0))
    _exit(status_at_write);
  change->link = -1;
  return !IsWatching() || AskToRelink(change, from_base, from, to_base, to);
}

// `record` has the path of `name` below the folder.
// NOLINTNEXTLINE(misc-no-recursion)
static void ReportTree(int link, int base, const char* name, struct SaveRecord* record, int depth) {
  struct stat facts;
  if (fstatat(base, name, &facts, AT_SYMLINK_NOFOLLOW) != 0) return;
  char* end = record->path + strlen(record->path);
  if (S_ISDIR(facts.st_mode)) end = stpcpy(end, "/");
  record->size = S_ISREG(facts.st_mode) ? facts.st_size : 0;
  Send(link, record);
  if (!S_ISDIR(facts.st_mode) || depth == kDeepestFolder) return;
  const long fd = syscall(SYS_openat, base, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  struct dirent64 entries[2];
  for (long size = 0; (size = syscall(SYS_getdents64, fd, entries, sizeof entries)) > 0;) {
    for (long at = 0; at < size;) {
      const struct dirent64* entry = (const struct dirent64*)((char*)entries + at);
      at += entry->d_reclen;
      if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0 ||
          end + strlen(entry->d_name) + 2 >= record->path + kLongestName)
        continue;
      stpcpy(end, entry->d_name);
      ReportTree(link, (int)fd, entry->d_name, record, depth + 1);
    }
  }
  syscall(SYS_close, fd);
}

int NoteRelinked(struct Change* change, int result, int from_base, const char* from, int to_base,
                 const char* to) {
  if (change->link < 0) return result;
  const int saved_errno = errno;
  struct SaveRecord record = {kSaveFailed, change->flags};
  struct stat facts;
  if (result == 0) {
    const bool took = Locate(from_base, from, O_NOFOLLOW, record.from, &facts);
    const bool made = Locate(to_base, to, O_NOFOLLOW, record.path, &facts);
    record.op = took && made ? kSaveMoved : made ? kSaveAdded : kSaveRemoved;
    if (!made) stpcpy(record.path, record.from);
  }
  record.op == kSaveAdded ? ReportTree(change->link, to_base, to, &record, 0)
                          : Send(change->link, &record);
  syscall(SYS_close, change->link);
  errno = saved_errno;
  return result;
}

// The agent calls this at each backward pass. Those that follow a write show where a save ends.
EXPORT void rankrun_note_step(void) {
  static int64_t steps, sent_at;
  int64_t* shared_steps = SharedSteps();
  if (shared_steps != NULL && ++steps > *shared_steps) *shared_steps = steps;
  struct timespec clock;
  clock_gettime(CLOCK_MONOTONIC, &clock);
  const int64_t now = clock.tv_sec * 1000 + clock.tv_nsec / 1000000;
  if ((urgent_steps == 0 && now - sent_at < kMillisecondsBetweenSteps) || !IsWatching()) return;
  if (urgent_steps > 0) --urgent_steps;
  sent_at = now;
  training_pid = getpid();
  training_thread = (pid_t)syscall(SYS_gettid);
  SendAlone(&(struct SaveRecord){kSaveStep});
}
