// The calls that create IPC objects, wrapped to record what they create.
//
// A call that may either create or open is first tried as an exclusive creation, since opening
// another job's object must not claim it. If that fails, the call is made as the program wrote it.

#include <dlfcn.h>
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

#include "host/preload/recorder.h"

#define EXPORT __attribute__((visibility("default")))

#define FOR_EACH_HOOK(DO) \
  DO(shm_open)            \
  DO(sem_open)            \
  DO(shmget)              \
  DO(semget)              \
  DO(open) DO(open64) DO(mkstemp) DO(mkstemp64) DO(mkostemp) DO(mkostemp64) DO(mkdir) DO(mkdtemp)

#define DECLARE_NEXT(name) static void* next_##name;
FOR_EACH_HOOK(DECLARE_NEXT)

static void* FindNext(void** slot, const char* name) {
  void* next = __atomic_load_n(slot, __ATOMIC_RELAXED);
  if (next != NULL) return next;
  const int saved_errno = errno;
  next = dlsym(RTLD_NEXT, name);
  __atomic_store_n(slot, next, __ATOMIC_RELAXED);
  errno = saved_errno;
  return next;
}

// The function that the program would have called without this library.
#define NEXT(name) ((__typeof__(&(name)))FindNext(&next_##name, #name))

// dlsym is not safe in a signal handler, or in the child of a threaded process.
#define FIND_NEXT(name) FindNext(&next_##name, #name);
__attribute__((constructor)) static void FindAll(void){FOR_EACH_HOOK(FIND_NEXT)}

// A program built with AddressSanitizer otherwise refuses to start under any preloaded library.
EXPORT const char* __asan_default_options(void) {
  return "verify_asan_link_order=0";
}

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

// Only libraries' own segments count. NCCL's and Open MPI's names could be a person's too
// ("nccl-report"), so they must also be made as those make them: for the owner alone.
static int OpenFile(__typeof__(&open) next, const char* path, int flags, va_list rest) {
  const bool creates = (flags & O_CREAT) != 0;
  const mode_t mode = creates || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
  const char* name = creates && (flags & O_PATH) == 0 ? NameInShm(path) : "";
  struct Creation creation;
  if (*name != '\0' &&
      (BearsOwnPid(name) ||
       ((IsNcclSegment(name) || IsOpenMpiSegment(name)) && (mode & 077) == 0)) &&
      BeginCreation(&creation, kIpcSharedMemory, "", path)) {
    const int saved_errno = errno;
    const int fd = next(path, flags | O_EXCL, mode);
    EndCreation(&creation, fd >= 0, fd);
    if (fd >= 0 || (flags & O_EXCL) != 0) return fd;
    errno = saved_errno;
  }
  return next(path, flags, mode);
}

#define HOOK_OPEN(name)                                     \
  EXPORT int name(const char* path, int flags, ...) {       \
    va_list rest;                                           \
    va_start(rest, flags);                                  \
    const int fd = OpenFile(NEXT(name), path, flags, rest); \
    va_end(rest);                                           \
    return fd;                                              \
  }
HOOK_OPEN(open)
HOOK_OPEN(open64)

static int NoteTempFile(const char* path, int fd) {
  if (fd >= 0 && IsNcclSegment(NameInShm(path))) RecordCreated(kIpcSharedMemory, path, fd);
  return fd;
}

EXPORT int mkstemp(char* path) { return NoteTempFile(path, NEXT(mkstemp)(path)); }
EXPORT int mkstemp64(char* path) { return NoteTempFile(path, NEXT(mkstemp64)(path)); }
EXPORT int mkostemp(char* path, int flags) {
  return NoteTempFile(path, NEXT(mkostemp)(path, flags));
}
EXPORT int mkostemp64(char* path, int flags) {
  return NoteTempFile(path, NEXT(mkostemp64)(path, flags));
}

EXPORT int mkdir(const char* path, mode_t mode) {
  struct Creation creation;
  const bool recorded = IsTempFolder(path) && BeginCreation(&creation, kIpcTempFolder, "", path);
  const int result = NEXT(mkdir)(path, mode);
  if (recorded) EndCreation(&creation, result == 0, -1);
  return result;
}

EXPORT char* mkdtemp(char* path) {
  char* made = NEXT(mkdtemp)(path);
  if (made != NULL && IsTempFolder(made)) RecordCreated(kIpcTempFolder, made, -1);
  return made;
}
