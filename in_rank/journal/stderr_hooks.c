// The calls by which programs write to stderr. Each does what it would have done, and a copy goes
// to the ring. A pipe would see static programs too, but it could keep neither the order of the
// ranks' lines, nor their terminal, nor which process wrote what.
//
// glibc's own functions call each other directly, which is why stdio's need hooks beside write.

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "in_rank/journal/interpose.h"
#include "in_rank/journal/recorder.h"
#include "in_rank/journal/saves.h"
#include "in_rank/journal/stderr_ring.h"

// NOLINTBEGIN(bugprone-reserved-identifier,clang-analyzer-valist.Uninitialized)
int __fprintf_chk(FILE* stream, int flag, const char* format, ...);
int __vfprintf_chk(FILE* stream, int flag, const char* format, va_list arguments);
__attribute__((noreturn)) void __assert_fail(const char* condition, const char* file, unsigned line,
                                             const char* function);

// clang-format off
#define FOR_EACH_HOOK(DO) \
  DO(write) DO(writev) DO(fwrite) DO(fputs) DO(fputc) DO(putc) DO(vfprintf) DO(__vfprintf_chk) \
  DO(perror) DO(__assert_fail)
// clang-format on
DEFINE_NEXT(FOR_EACH_HOOK)

// Of one write, only the end is kept.
enum { kLongestCopy = 64 * 1024 };

// The launcher's pid may be another's by now, so nothing is opened but that very file.
static struct StderrRing* MapRing(off_t slot, char* rest) {
  const uint64_t descriptor = *rest == ',' ? strtoull(rest + 1, &rest, 10) : 0;
  const ino_t inode = *rest == ',' ? strtoull(rest + 1, &rest, 10) : 0;
  const char* folder_end = strstr(rest, "/fd/");
  char path[64] = "";
  if (inode == 0 || folder_end == NULL || folder_end - rest > 24) return NULL;
  PutNumber(mempcpy(path, rest, (size_t)(folder_end - rest) + 4), descriptor);
  const off_t size = sizeof(struct StderrRing);
  struct stat file;
  if (stat(path, &file) != 0 || file.st_ino != inode || !S_ISREG(file.st_mode) ||
      slot >= file.st_size / size)
    return NULL;
  const int fd = (int)syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_CLOEXEC);
  if (fd < 0) return NULL;
  void* ring = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, slot * size);
  syscall(SYS_close, fd);
  return ring != MAP_FAILED ? ring : NULL;
}

// It is mapped at the first write. A rank that is forked from a preloaded Python gets another.
static struct StderrRing* OwnRing(void) {
  static struct StderrRing* ring;
  static long mapped_slot;
  const char* setting = Setting();
  if (setting == NULL) return NULL;
  char* rest = NULL;
  const long slot = strtol(setting, &rest, 10);
  if (ring == NULL || slot != mapped_slot) ring = MapRing(mapped_slot = slot, rest);
  return ring;
}

int64_t* SharedSteps(void) {
  struct StderrRing* ring = OwnRing();
  return ring != NULL ? &ring->steps : NULL;
}

// The agent calls this too, with the reason that glibc has for an abort.
EXPORT void rankrun_copy_stderr(const char* text, size_t length) {
  const int saved_errno = errno;
  struct StderrRing* ring = OwnRing();
  errno = saved_errno;
  if (ring == NULL) return;
  const char* const end = text + length;
  if (length > kLongestCopy) text = end - kLongestCopy;
  struct timespec now = {0};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const pid_t pid = getpid();
  const uint64_t cells = (uint64_t)(end - text + kStderrCellText - 1) / kStderrCellText;
  for (uint64_t at = __atomic_fetch_add(&ring->count, cells, __ATOMIC_RELAXED); text < end;) {
    struct StderrCell* cell = &ring->cells[at % kStderrCells];
    const uint8_t part = end - text < kStderrCellText ? (uint8_t)(end - text) : kStderrCellText;
    cell->pid = pid;
    cell->milliseconds = (uint32_t)(now.tv_sec * 1000 + now.tv_nsec / 1000000);
    cell->length = part;
    mempcpy(cell->text, text, part);
    text += part;
    __atomic_store_n(&cell->number, (uint32_t)++at, __ATOMIC_RELEASE);
  }
}

static bool IsStderr(const FILE* stream) { return stream->_fileno == STDERR_FILENO; }

static void CopyText(const char* text) { rankrun_copy_stderr(text, strlen(text)); }

__attribute__((noinline)) static void CopyFormatted(const char* format, va_list arguments) {
  char text[2048] = "";
  const int saved_errno = errno;
  va_list copy;
  va_copy(copy, arguments);
  vsnprintf(text, sizeof text, format, copy);  // NOLINT(clang-analyzer-security.*)
  va_end(copy);
  errno = saved_errno;
  CopyText(text);
}

static void CopyFormat(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  CopyFormatted(format, arguments);
  va_end(arguments);
}

// Only what the kernel has taken is known to be readable.
EXPORT ssize_t write(int fd, const void* bytes, size_t length) {
  const ssize_t written = NEXT(write)(fd, bytes, length);
  if (fd == STDERR_FILENO && written > 0) rankrun_copy_stderr(bytes, (size_t)written);
  return written;
}

EXPORT ssize_t writev(int fd, const struct iovec* parts, int count) {
  const ssize_t written = NEXT(writev)(fd, parts, count);
  for (size_t left = fd == STDERR_FILENO && written > 0 ? (size_t)written : 0; left > 0; ++parts) {
    const size_t length = parts->iov_len < left ? parts->iov_len : left;
    rankrun_copy_stderr(parts->iov_base, length);
    left -= length;
  }
  return written;
}

EXPORT size_t fwrite(const void* items, size_t size, size_t count, FILE* stream) {
  if (size * count > 0 && IsStderr(stream)) rankrun_copy_stderr(items, size * count);
  return NEXT(fwrite)(items, size, count, stream);
}

EXPORT int fputs(const char* text, FILE* stream) {
  if (IsStderr(stream)) CopyText(text);
  return NEXT(fputs)(text, stream);
}

EXPORT int fputc(int letter, FILE* stream) {
  if (IsStderr(stream)) rankrun_copy_stderr(&(char){(char)letter}, 1);
  return NEXT(fputc)(letter, stream);
}

EXPORT int putc(int letter, FILE* stream) {
  if (IsStderr(stream)) rankrun_copy_stderr(&(char){(char)letter}, 1);
  return NEXT(putc)(letter, stream);
}

EXPORT int vfprintf(FILE* stream, const char* format, va_list arguments) {
  if (IsStderr(stream)) CopyFormatted(format, arguments);
  return NEXT(vfprintf)(stream, format, arguments);
}

EXPORT int __vfprintf_chk(FILE* stream, int flag, const char* format, va_list arguments) {
  if (IsStderr(stream)) CopyFormatted(format, arguments);
  return NEXT(__vfprintf_chk)(stream, flag, format, arguments);
}

EXPORT int fprintf(FILE* stream, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (IsStderr(stream)) CopyFormatted(format, arguments);
  const int length = NEXT(vfprintf)(stream, format, arguments);
  va_end(arguments);
  return length;
}

EXPORT int __fprintf_chk(FILE* stream, int flag, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (IsStderr(stream)) CopyFormatted(format, arguments);
  const int length = NEXT(__vfprintf_chk)(stream, flag, format, arguments);
  va_end(arguments);
  return length;
}

EXPORT void perror(const char* what) {
  CopyFormat(what != NULL && *what != '\0' ? "%s: %m\n" : "%m\n", what);
  NEXT(perror)(what);
}

EXPORT void __assert_fail(const char* condition, const char* file, unsigned line,
                          const char* function) {
  CopyFormat("%s: %s:%u: %s: Assertion `%s' failed.\n", program_invocation_short_name, file, line,
             function, condition);
  NEXT(__assert_fail)(condition, file, line, function);
  abort();
}
// NOLINTEND(bugprone-reserved-identifier,clang-analyzer-valist.Uninitialized)
