#include "in_rank/journal/saves.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "in_rank/journal/interpose.h"
#include "in_rank/journal/recorder.h"
#include "in_rank/journal/save_format.h"

#define FOR_EACH_HOOK(DO) DO(close) DO(fopen) DO(fopen64) DO(fclose) DO(rename) DO(renameat)
DEFINE_NEXT(FOR_EACH_HOOK)

enum { kMostDescriptors = 65536, kMostReadsTold = 256 };

static char folder[kLongestPath];
static char fifo[kLongestPath];
// By descriptor. The pid tells a file from one that a child of fork or vfork has inherited.
static pid_t writers[kMostDescriptors];
static int reads_told;

void ReadSavesSetting(void) {
  const char* given_folder = getenv(SAVES_FOLDER_VARIABLE);
  const char* given_fifo = getenv(SAVES_FIFO_VARIABLE);
  if (given_folder == NULL || strlen(given_folder) >= sizeof folder || given_fifo == NULL ||
      strlen(given_fifo) >= sizeof fifo)
    return;
  stpcpy(fifo, given_fifo);
  stpcpy(folder, given_folder);
}

static void Send(const struct SaveRecord* record) {
  // For reading too, so that a launcher that has gone causes no SIGPIPE.
  const long fd = syscall(SYS_openat, AT_FDCWD, fifo, O_RDWR | O_NONBLOCK | O_CLOEXEC);
  if (fd < 0) return;
  syscall(SYS_write, fd, record, sizeof *record);
  syscall(SYS_close, fd);
}

// The kernel's name for the file, whatever link or relative path the program took to it.
__attribute__((noinline)) static bool Describe(enum SaveOp op, int fd, struct SaveRecord* record) {
  char link[48] = "/proc/self/fd/";
  *PutNumber(link + strlen(link), (uint64_t)fd) = '\0';
  char path[2 * kLongestPath];
  const long length = syscall(SYS_readlinkat, AT_FDCWD, link, path, sizeof path - 1);
  path[length > 0 ? length : 0] = '\0';
  const bool is_inside = strncmp(path, folder, strlen(folder)) == 0;
  struct stat file;
  if ((!is_inside && op != kSaveClosed) || fstat(fd, &file) != 0) return false;
  if (op == kSaveMoved && S_ISDIR(file.st_mode))
    op = kSaveMovedFolder;
  else if (!S_ISREG(file.st_mode))
    return false;
  *record = (struct SaveRecord){op, getpid(), fd, 0, file.st_ino, file.st_size, ""};
  if (is_inside) strncat(record->path, path + strlen(folder), sizeof record->path - 1);
  return true;
}

static bool Tell(enum SaveOp op, int fd) {
  struct SaveRecord record;
  const bool is_news = Describe(op, fd, &record);
  if (is_news) Send(&record);
  return is_news;
}

int NoteOpened(int fd, int flags) {
  if (folder[0] == '\0' || fd < 0 || fd >= kMostDescriptors || !IsRecording()) return fd;
  const int saved_errno = errno;
  const bool writes = (flags & O_ACCMODE) == O_WRONLY || (flags & (O_CREAT | O_TRUNC)) != 0;
  if (writes && (flags & O_APPEND) == 0) {  // what is appended to is a log
    if (Tell(kSaveOpened, fd)) writers[fd] = getpid();
  } else if (!writes && (flags & O_PATH) == 0 && reads_told < kMostReadsTold) {
    reads_told += Tell(kSaveRead, fd);
  }
  errno = saved_errno;
  return fd;
}

static bool IsBeingWritten(int fd) {
  return folder[0] != '\0' && fd >= 0 && fd < kMostDescriptors && writers[fd] != 0 &&
         writers[fd] == getpid();
}

// It tells afterwards, since closing is when a network file system writes the most.
__attribute__((noinline)) static int CloseAndTell(int fd, FILE* stream) {
  int saved_errno = errno;
  writers[fd] = 0;
  struct SaveRecord record;
  const bool is_news = Describe(kSaveClosed, fd, &record);
  errno = saved_errno;
  const int result = stream != NULL ? NEXT(fclose)(stream) : NEXT(close)(fd);
  saved_errno = errno;
  if (is_news) Send(&record);
  errno = saved_errno;
  return result;
}

EXPORT int close(int fd) { return IsBeingWritten(fd) ? CloseAndTell(fd, NULL) : NEXT(close)(fd); }

EXPORT int fclose(FILE* stream) {
  const int fd = stream->_fileno;  // fileno() sets errno for a stream that has none
  return IsBeingWritten(fd) ? CloseAndTell(fd, stream) : NEXT(fclose)(stream);
}

static FILE* NoteStream(FILE* stream, const char* mode) {
  if (stream != NULL && mode[0] != 'a')
    NoteOpened(fileno(stream), mode[0] == 'w' ? O_WRONLY : O_RDONLY);
  return stream;
}

EXPORT FILE* fopen(const char* path, const char* mode) {
  return NoteStream(NEXT(fopen)(path, mode), mode);
}

EXPORT FILE* fopen64(const char* path, const char* mode) {
  return NoteStream(NEXT(fopen64)(path, mode), mode);
}

// Lightning, for one, writes a checkpoint elsewhere and then moves it in.
static int NoteMoved(int result, int base, const char* path) {
  if (folder[0] == '\0' || result != 0 || !IsRecording()) return result;
  const int saved_errno = errno;
  const long fd = syscall(SYS_openat, base, path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
  if (fd >= 0) {
    Tell(kSaveMoved, (int)fd);
    syscall(SYS_close, fd);
  }
  errno = saved_errno;
  return result;
}

EXPORT int rename(const char* from, const char* to) {
  return NoteMoved(NEXT(rename)(from, to), AT_FDCWD, to);
}

EXPORT int renameat(int from_base, const char* from, int to_base, const char* to) {
  return NoteMoved(NEXT(renameat)(from_base, from, to_base, to), to_base, to);
}
