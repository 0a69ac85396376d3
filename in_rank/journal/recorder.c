#include "in_rank/journal/recorder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <time.h>
#include <unistd.h>

#include "in_rank/journal/leave_running.h"
#include "in_rank/journal/saves.h"

// All I/O is by raw system call: libc's wrappers are cancellation points, and may be hooked.

struct Identity {
  uint64_t device;
  uint64_t inode;
  uint64_t birth;
};

static char saved_setting[kLongestPath];
static bool saw_leave_running;

// The program may empty its environment later.
// A rank that was forked from a preloaded Python calls this again, with its own setting.
__attribute__((constructor, visibility("default"))) void rankrun_reread_setting(void) {
  const char* setting = getenv(JOURNAL_VARIABLE);
  if (setting != NULL && strlen(setting) < sizeof saved_setting) stpcpy(saved_setting, setting);
  saw_leave_running = getenv(LEAVE_RUNNING_VARIABLE) != NULL;
  ReadSavesSetting();
}

// Other libraries' constructors run before ours.
const char* Setting(void) {
  // Only with the flag: a launcher from before an upgrade may have an odd tag of its own.
  struct rlimit tag;
  if (saw_leave_running && getrlimit(RLIMIT_LOCKS, &tag) == 0 && IsLeftRunningMark(tag.rlim_cur))
    return NULL;
  return saved_setting[0] != '\0' ? saved_setting : getenv(JOURNAL_VARIABLE);
}

bool IsRecording(void) { return Setting() != NULL; }

static uint64_t Nanoseconds(int64_t seconds, int64_t nanoseconds) {
  return (uint64_t)(seconds * 1000000000 + nanoseconds);
}

static uint64_t Now(clockid_t clock) {
  struct timespec now = {0};
  clock_gettime(clock, &now);
  return Nanoseconds(now.tv_sec, now.tv_nsec);
}

static uint64_t NewToken(void) {
  return Now(CLOCK_MONOTONIC) ^ ((uint64_t)syscall(SYS_gettid) << 40);
}

static bool Identify(int fd, const char* path, int flags, struct Identity* identity) {
  struct statx extended;
  if (syscall(SYS_statx, fd, path, flags, STATX_INO | STATX_BTIME, &extended) == 0) {
    identity->device = makedev(extended.stx_dev_major, extended.stx_dev_minor);
    identity->inode = extended.stx_ino;
    identity->birth = (extended.stx_mask & STATX_BTIME) != 0
                          ? Nanoseconds(extended.stx_btime.tv_sec, extended.stx_btime.tv_nsec)
                          : 0;
    return true;
  }
  struct stat plain;  // old container runtimes forbid statx
  if (errno == ENOENT || fstatat(fd, path, &plain, flags) != 0) return false;
  *identity = (struct Identity){plain.st_dev, plain.st_ino, 0};
  return true;
}

char* PutNumber(char* out, uint64_t number) {
  char digits[20];
  int count = 0;
  do {
    digits[count++] = (char)('0' + number % 10);
    number /= 10;
  } while (number != 0);
  while (count > 0) *out++ = digits[--count];
  return out;
}

// Writing past `ulimit -f` would kill the program.
static bool HasRoom(long fd, size_t length) {
  struct rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return true;
  return (rlim_t)syscall(SYS_lseek, fd, 0, SEEK_END) + 64 * length < limit.rlim_cur;
}

// The launcher's pid may be another's by now, so the descriptor must name this very journal.
static long OpenSpare(const char* setting, const char* journal) {
  char spare_path[64] = "";
  const char* start = strchr(setting, '/');
  if (start >= journal || (size_t)(journal - start) > sizeof spare_path) return -1;
  strncat(spare_path, start, (size_t)(journal - start) - 1);
  char target[kLongestPath + 32] = "";
  if (syscall(SYS_readlinkat, AT_FDCWD, spare_path, target, sizeof target - 1) <= 0) return -1;
  const char* folder = memrchr(journal, '/', (size_t)(strrchr(journal, '/') - journal));
  if (folder == NULL || strstr(target, folder) == NULL) return -1;
  return syscall(SYS_openat, AT_FDCWD, spare_path, O_WRONLY | O_APPEND | O_CLOEXEC);
}

static void Append(const char* setting, const char* journal, const char* record, size_t length) {
  // The launcher compacts the journal by renaming a new file over it, and then reads the old one
  // to its end. So a record is safe if its file still had a name after the write.
  for (int tries = 0; tries < 4; ++tries) {
    long fd = syscall(SYS_openat, AT_FDCWD, journal, O_WRONLY | O_APPEND | O_CLOEXEC);
    const bool is_spare = fd < 0 && errno == ENOENT;
    if (is_spare) fd = OpenSpare(setting, journal);
    if (fd < 0) break;
    const bool written =
        HasRoom(fd, length) && syscall(SYS_write, fd, record, length) == (long)length;
    if (!written) syscall(SYS_fchmod, fd, 0600 | kJournalLostRecord);
    struct stat info;
    const bool replaced = written && !is_spare && fstat((int)fd, &info) == 0 && info.st_nlink == 0;
    syscall(SYS_close, fd);
    if (!replaced) return;
  }
  syscall(SYS_fchmodat, AT_FDCWD, journal,
          0600 | kJournalLostRecord);  // as when descriptors ran out
}

static void Write(enum JournalOp op, int kind, uint64_t token, struct Identity identity,
                  const char* path) {
  const char* setting = Setting();
  const char* colon = setting != NULL ? strchr(setting, ':') : NULL;
  if (colon == NULL || colon[1] != '/' || strlen(path) >= kLongestPath) return;
  char record[kLongestPath + 128] = {'\0', (char)op, ' ', (char)kind};
  char* end = record + 4;
  const uint64_t numbers[] = {strtoul(setting, NULL, 10), token, identity.device, identity.inode,
                              identity.birth};
  for (size_t at = 0; at < sizeof numbers / sizeof *numbers; ++at) {
    *end++ = ' ';
    end = PutNumber(end, numbers[at]);
  }
  end = stpcpy(stpcpy(stpcpy(end, " "), path), "$") + 1;
  Append(setting, colon + 1, record, (size_t)(end - record));
}

static void WriteOutcome(int kind, uint64_t token, const char* path, bool created, int fd) {
  const int saved_errno = errno;
  struct Identity identity = {0};
  created = created && (fd >= 0 ? Identify(fd, "", AT_EMPTY_PATH, &identity)
                                : Identify(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, &identity));
  Write(created ? kJournalCreated : kJournalFailed, kind, token, identity, path);
  errno = saved_errno;
}

bool BeginCreation(struct Creation* creation, enum IpcKind kind, const char* prefix,
                   const char* name) {
  if (Setting() == NULL || strlen(prefix) + strlen(name) >= sizeof creation->path) return false;
  const int saved_errno = errno;
  stpcpy(stpcpy(creation->path, prefix), name);
  struct Identity identity = {0};
  const bool is_new = !Identify(AT_FDCWD, creation->path, AT_SYMLINK_NOFOLLOW, &identity);
  if (is_new) {
    creation->kind = kind;
    creation->token = NewToken();
    identity.birth = Now(CLOCK_REALTIME_COARSE);  // the clock that files are stamped by
    Write(kJournalIntent, kind, creation->token, identity, creation->path);
  }
  errno = saved_errno;
  return is_new;
}

void EndCreation(const struct Creation* creation, bool created, int fd) {
  WriteOutcome(creation->kind, creation->token, creation->path, created, fd);
}

void RecordCreated(enum IpcKind kind, const char* path, int fd) {
  WriteOutcome(kind, 0, path, true, fd);
}

static void WriteSysv(enum JournalOp op, int kind, uint64_t token, int number, int key) {
  const int saved_errno = errno;
  struct Identity ipc_namespace = {0};
  Identify(AT_FDCWD, "/proc/self/ns/ipc", 0, &ipc_namespace);
  char key_text[24];
  *PutNumber(key_text, (uint32_t)key) = '\0';
  Write(op, kind, token,
        (struct Identity){ipc_namespace.inode, (uint64_t)number, Now(CLOCK_REALTIME_COARSE)},
        key_text);
  errno = saved_errno;
}

// The kernel names the creator of a segment, but not of a semaphore set.
uint64_t BeginSysv(enum IpcKind kind, int key) {
  const uint64_t token = NewToken();
  if (kind == kIpcSysvMemory) WriteSysv(kJournalIntent, kind, token, getpid(), key);
  return token;
}

void EndSysv(enum IpcKind kind, uint64_t token, int id, int key) {
  WriteSysv(id >= 0 ? kJournalCreated : kJournalFailed, kind, token, id >= 0 ? id : 0, key);
}

void RecordOwnFile(int fd) { WriteOutcome(kNoteOwnFile, 0, "", true, fd); }

void RecordSetUser(int id, int pid) { WriteSysv(kJournalCreated, kNoteSetUser, 0, id, pid); }

void RecordGap(enum JournalNote reason) {
  const int saved_errno = errno;
  Write(kJournalCreated, reason, 0, (struct Identity){0}, "");
  errno = saved_errno;
}
