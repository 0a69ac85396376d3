// The calls that create IPC objects, wrapped to record what they create.
//
// A call that may either create or open is first tried as an exclusive creation, since opening
// another job's object must not claim it. If that fails, the call is made as the program wrote it.

#include <errno.h>
#include <fcntl.h>
#include <semaphore.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

#include "in_rank/journal/interpose.h"
#include "in_rank/journal/recorder.h"
#include "in_rank/journal/saves.h"

// clang-format off
#define FOR_EACH_HOOK(DO) \
  DO(shm_open) DO(sem_open) DO(shmget) DO(semget) DO(semop) DO(semtimedop) DO(open) DO(open64) \
  DO(openat) DO(openat64) DO(mkstemp) DO(mkstemp64) DO(mkostemp) DO(mkostemp64) DO(mkdir) DO(mkdtemp)
// clang-format on
DEFINE_NEXT(FOR_EACH_HOOK)

// A program built with AddressSanitizer otherwise refuses to start under any preloaded library.
EXPORT const char* __asan_default_options(void) { return "verify_asan_link_order=0"; }

// libc declares these arguments non-null, but fails with EFAULT where we would crash.
static bool IsGiven(const char* volatile text) { return text != NULL; }

static const char* WithoutSlashes(const char* name) { return name + strspn(name, "/"); }

// The name of a file directly in /dev/shm, or "".
static const char* NameInShm(const char* path) {
  const size_t length = sizeof SHM_FOLDER - 1;
  return IsGiven(path) && strncmp(path, SHM_FOLDER, length) == 0 ? path + length : "";
}

// A checkpoint may be called torch_0_1000.
static bool BearsOwnPid(const char* name) {
  if (!BearsPid(name)) return false;
  unsigned long pid = 0;  // not by strtol, which can set errno
  for (name += strcspn(name, "0123456789"); *name >= '0' && *name <= '9'; ++name) {
    pid = 10 * pid + (unsigned long)(*name - '0');
  }
  return pid == (unsigned long)getpid();
}

static bool IsTempFolder(const char* path) {
  return IsGiven(path) && path[0] == '/' && IsLibraryTempFolder(strrchr(path, '/') + 1);
}

EXPORT int shm_open(const char* name, int flags, mode_t mode) {
  struct Creation creation;
  if ((flags & O_CREAT) != 0 &&
      BeginCreation(&creation, kIpcSharedMemory, SHM_FOLDER, WithoutSlashes(name))) {
    const int saved_errno = errno;
    const int fd = NEXT(shm_open)(name, flags | O_EXCL, mode);
    EndCreation(&creation, fd >= 0, fd);
    if (fd >= 0 || (flags & O_EXCL) != 0) return fd;
    errno = saved_errno;
  }
  return NEXT(shm_open)(name, flags, mode);
}

EXPORT sem_t* sem_open(const char* name, int flags, ...) {
  if ((flags & O_CREAT) == 0) return NEXT(sem_open)(name, flags);
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = va_arg(rest, mode_t);
  const unsigned value = va_arg(rest, unsigned);
  va_end(rest);
  if ((flags & O_EXCL) == 0) {  // as libc begins, which shows in errno
    sem_t* existing = NEXT(sem_open)(name, flags & ~O_CREAT);
    if (existing != SEM_FAILED || errno != ENOENT) return existing;
  }
  struct Creation creation;
  if (BeginCreation(&creation, kIpcSemaphore, SHM_FOLDER "sem.", WithoutSlashes(name))) {
    const int saved_errno = errno;
    sem_t* semaphore = NEXT(sem_open)(name, flags | O_EXCL, mode, value);
    EndCreation(&creation, semaphore != SEM_FAILED, -1);
    if (semaphore != SEM_FAILED || (flags & O_EXCL) != 0) return semaphore;
    errno = saved_errno;
  }
  return NEXT(sem_open)(name, flags, mode, value);
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define HOOK_SYSV(name, size_type, kind)                      \
  EXPORT int name(key_t key, size_type size, int flags) {     \
    if (key == IPC_PRIVATE || (flags & IPC_CREAT) != 0) {     \
      const int saved_errno = errno;                          \
      const uint64_t token = BeginSysv(kind, key);            \
      const int id = NEXT(name)(key, size, flags | IPC_EXCL); \
      EndSysv(kind, token, id, key);                          \
      if (id >= 0 || (flags & IPC_EXCL) != 0) return id;      \
      errno = saved_errno;                                    \
    }                                                         \
    return NEXT(name)(key, size, flags);                      \
  }
// NOLINTEND(bugprone-macro-parentheses)
HOOK_SYSV(shmget, size_t, kIpcSysvMemory)
HOOK_SYSV(semget, int, kIpcSysvSemaphores)

// A set remembers only who used it last, and this call is about to replace that.
static void NoteLastUser(int id, const struct sembuf* volatile operations, size_t count) {
  static uint64_t noted[256];
  const int saved_errno = errno;
  const int pid = operations != NULL && count > 0 ? semctl(id, operations[0].sem_num, GETPID) : 0;
  errno = saved_errno;
  const uint64_t user = (uint64_t)id << 32 | (uint32_t)pid;
  if (pid > 0 &&
      __atomic_exchange_n(&noted[(uint8_t)(id * 31U + pid)], user, __ATOMIC_RELAXED) != user &&
      pid != getpid())
    RecordSetUser(id, pid);
}

EXPORT int semop(int id, struct sembuf* operations, size_t count) {
  NoteLastUser(id, operations, count);
  return NEXT(semop)(id, operations, count);
}

EXPORT int semtimedop(int id, struct sembuf* operations, size_t count,
                      const struct timespec* timeout) {
  NoteLastUser(id, operations, count);
  return NEXT(semtimedop)(id, operations, count, timeout);
}

static bool TakesMode(int flags) {
  return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
}

// Only libraries' own segments are removed. NCCL's and Open MPI's names could be a person's too
// ("nccl-report"), so they must also be made as those make them: for the owner alone.
// Any other file is only noted, so that it counts for the budget once it has no name.
// Returns whether `fd` is the call's result.
static bool CreateInShm(const char* path, int flags, mode_t mode, int* fd) {
  const char* name = (flags & O_CREAT) != 0 && (flags & O_PATH) == 0 ? NameInShm(path) : "";
  if (*name == '\0' || !IsRecording()) return false;
  const bool is_segment =
      BearsOwnPid(name) || ((IsNcclSegment(name) || IsOpenMpiSegment(name)) && (mode & 077) == 0);
  struct Creation creation;
  if (is_segment && !BeginCreation(&creation, kIpcSharedMemory, "", path)) return false;
  const int saved_errno = errno;
  *fd = NEXT(open64)(path, flags | O_EXCL, mode);
  if (is_segment) {
    EndCreation(&creation, *fd >= 0, *fd);
  } else if (*fd >= 0) {
    RecordOwnFile(*fd);
  }
  if (*fd >= 0 || (flags & O_EXCL) != 0) return true;
  errno = saved_errno;
  return false;
}

// As above. Returns whether `fd` is the call's result.
static bool CreateTempFile(const char* path, int flags, mode_t mode, int* fd) {
  struct Creation creation;
  if ((flags & O_CREAT) == 0 || !IsGiven(path) || path[0] != '/' ||
      !IsLibraryTempFile(strrchr(path, '/') + 1) ||
      !BeginCreation(&creation, kIpcTempFile, "", path))
    return false;
  *fd = NEXT(open64)(path, flags | O_EXCL, mode);
  EndCreation(&creation, *fd >= 0, *fd);
  return *fd >= 0;
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define OPEN_BODY(name, base, ...)                                                     \
  va_list rest;                                                                        \
  va_start(rest, flags);                                                               \
  const mode_t mode = TakesMode(flags) ? va_arg(rest, mode_t) : 0;                     \
  va_end(rest);                                                                        \
  struct Change change;                                                                \
  if (!MayOpen(&change, base, path, flags)) return -1;                                 \
  int fd = -1;                                                                         \
  if (!CreateTempFile(path, flags, mode, &fd) && !CreateInShm(path, flags, mode, &fd)) \
    fd = NEXT(name)(__VA_ARGS__, flags, mode);                                         \
  return NoteOpened(&change, fd, flags)
// NOLINTEND(bugprone-macro-parentheses)

EXPORT int open(const char* path, int flags, ...) { OPEN_BODY(open, AT_FDCWD, path); }
EXPORT int open64(const char* path, int flags, ...) { OPEN_BODY(open64, AT_FDCWD, path); }
EXPORT int openat(int base, const char* path, int flags, ...) {
  OPEN_BODY(openat, base, base, path);
}
EXPORT int openat64(int base, const char* path, int flags, ...) {
  OPEN_BODY(openat64, base, base, path);
}

static int NoteTempFile(const char* path, int fd) {
  const char* name = fd >= 0 ? NameInShm(path) : "";
  if (IsNcclSegment(name)) {
    RecordCreated(kIpcSharedMemory, path, fd);
  } else if (*name != '\0') {
    RecordOwnFile(fd);
  }
  return fd;
}

#define TEMP_FILE_BODY(call)                                           \
  struct Change change;                                                \
  return MayOpen(&change, AT_FDCWD, path, O_WRONLY)                    \
             ? NoteOpened(&change, NoteTempFile(path, call), O_WRONLY) \
             : -1

EXPORT int mkstemp(char* path) { TEMP_FILE_BODY(NEXT(mkstemp)(path)); }
EXPORT int mkstemp64(char* path) { TEMP_FILE_BODY(NEXT(mkstemp64)(path)); }
EXPORT int mkostemp(char* path, int flags) { TEMP_FILE_BODY(NEXT(mkostemp)(path, flags)); }
EXPORT int mkostemp64(char* path, int flags) { TEMP_FILE_BODY(NEXT(mkostemp64)(path, flags)); }

EXPORT int mkdir(const char* path, mode_t mode) {
  struct Change change;
  if (!MayRelink(&change, AT_FDCWD, NULL, AT_FDCWD, path)) return -1;
  struct Creation creation;
  const bool recorded = IsTempFolder(path) && BeginCreation(&creation, kIpcTempFolder, "", path);
  const int result = NEXT(mkdir)(path, mode);
  if (recorded) EndCreation(&creation, result == 0, -1);
  return NoteRelinked(&change, result, AT_FDCWD, NULL, AT_FDCWD, path);
}

EXPORT char* mkdtemp(char* path) {
  char* made = NEXT(mkdtemp)(path);
  if (made != NULL && IsTempFolder(made)) RecordCreated(kIpcTempFolder, made, -1);
  return made;
}
