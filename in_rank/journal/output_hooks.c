// The calls by which programs print. Each does what it would have done, and a copy goes to the
// rings. A pipe would see static programs too, but it could keep neither the order of the ranks'
// lines, nor their terminal, nor which process wrote what.
//
// glibc's own functions call each other directly, which is why stdio's need hooks beside write.

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "in_rank/journal/interpose.h"
#include "in_rank/journal/output_ring.h"
#include "in_rank/journal/recorder.h"
#include "in_rank/journal/saves.h"

// NOLINTBEGIN(bugprone-reserved-identifier,clang-analyzer-valist.Uninitialized)
int __fprintf_chk(FILE* stream, int flag, const char* format, ...);
int __vfprintf_chk(FILE* stream, int flag, const char* format, va_list arguments);
int __printf_chk(int flag, const char* format, ...);
__attribute__((noreturn)) void __assert_fail(const char* condition, const char* file, unsigned line,
                                             const char* function);

// clang-format off
#define FOR_EACH_HOOK(DO) \
  DO(write) DO(writev) DO(fwrite) DO(fputs) DO(fputc) DO(putc) DO(vfprintf) DO(__vfprintf_chk) \
  DO(puts) DO(fwrite_unlocked) DO(fputs_unlocked) DO(ioctl) DO(perror) DO(__assert_fail)
// clang-format on
DEFINE_NEXT(FOR_EACH_HOOK)

// Of one write, only the end is kept.
enum { kLongestError = 64 * 1024, kLongestPrint = 1024 * 1024 };

// The launcher's pid may be another's by now, so nothing is opened but that very file.
static struct KeeperRings* MapRing(off_t slot, char* rest) {
  const uint64_t descriptor = *rest == ',' ? strtoull(rest + 1, &rest, 10) : 0;
  const ino_t inode = *rest == ',' ? strtoull(rest + 1, &rest, 10) : 0;
  const char* folder_end = strstr(rest, "/fd/");
  char path[64] = "";
  if (inode == 0 || folder_end == NULL || folder_end - rest > 24) return NULL;
  PutNumber(mempcpy(path, rest, (size_t)(folder_end - rest) + 4), descriptor);
  const off_t size = sizeof(struct KeeperRings);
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
static struct KeeperRings* OwnRing(void) {
  static struct KeeperRings* ring;
  static long mapped_slot;
  const char* setting = Setting();
  if (setting == NULL) return NULL;
  char* rest = NULL;
  const long slot = strtol(setting, &rest, 10);
  if (ring == NULL || slot != mapped_slot) ring = MapRing(mapped_slot = slot, rest);
  return ring;
}

int64_t* SharedSteps(void) {
  struct KeeperRings* ring = OwnRing();
  return ring != NULL ? &ring->steps : NULL;
}

// As of the last look.
static _Atomic pid_t own_pid;
static _Atomic bool is_kept[3];  // by descriptor

static void AddCells(struct OutputCell* cells, uint64_t size, uint64_t* count, int fd,
                     const char* text, const char* end) {
  struct timespec now = {0};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const uint64_t needed = (uint64_t)(end - text + kCellText - 1) / kCellText;
  for (uint64_t at = __atomic_fetch_add(count, needed, __ATOMIC_RELAXED); text < end;) {
    struct OutputCell* cell = &cells[at % size];
    const uint8_t part = end - text < kCellText ? (uint8_t)(end - text) : kCellText;
    cell->pid = own_pid;
    cell->milliseconds = (uint32_t)(now.tv_sec * 1000 + now.tv_nsec / 1000000);
    cell->fd = (uint8_t)fd;
    cell->length = part;
    mempcpy(cell->text, text, part);
    text += part;
    __atomic_store_n(&cell->number, (uint32_t)++at, __ATOMIC_RELEASE);
  }
}

static const struct GivenStreams* OwnStreams(void) {
  static const struct GivenStreams kNone;
  const struct KeeperRings* rings = OwnRing();
  return rings != NULL ? &rings->given : &kNone;
}

static bool IsGiven(int fd, const struct GivenStreams* given) {
  struct stat file;
  if (fstat(fd, &file) != 0) return false;
  return (given->files[0][0] == file.st_dev && given->files[0][1] == file.st_ino) ||
         (given->files[1][0] == file.st_dev && given->files[1][1] == file.st_ino);
}

// Returns whether what is written to `fd` is to be copied.
static bool LookAt(int fd) {
  if (fd != STDOUT_FILENO && fd != STDERR_FILENO) return false;
  const int saved_errno = errno;
  const struct GivenStreams* given = OwnStreams();
  const bool keeps = given->are_kept != 0 && IsGiven(fd, given);
  errno = saved_errno;
  is_kept[fd] = keeps;
  if (!keeps && fd != STDERR_FILENO) return false;
  own_pid = getpid();
  return true;
}

// Once for each filling of its buffer, so that putc costs no system call.
static bool LookAtStream(const FILE* stream) {
  const bool is_filling =
      stream->_fileno == STDOUT_FILENO && stream->_IO_write_ptr != stream->_IO_write_base;
  return is_filling ? is_kept[STDOUT_FILENO] : LookAt(stream->_fileno);
}

static void Copy(int fd, const char* text, size_t length) {
  const int saved_errno = errno;
  struct KeeperRings* rings = OwnRing();
  errno = saved_errno;
  const char* const end = text + length;
  if (rings != NULL && fd == STDERR_FILENO)
    AddCells(rings->errors, kErrorCells, &rings->error_count, fd,
             length > kLongestError ? end - kLongestError : text, end);
  if (rings != NULL && is_kept[fd == STDERR_FILENO ? STDERR_FILENO : STDOUT_FILENO])
    AddCells(rings->printed, kPrintedCells, &rings->printed_count, fd,
             length > kLongestPrint ? end - kLongestPrint : text, end);
}

// The agent calls this, with the reason that glibc has for an abort.
EXPORT void rankrun_copy_stderr(const char* text, size_t length) {
  if (LookAt(STDERR_FILENO)) Copy(STDERR_FILENO, text, length);
}

__attribute__((noinline)) static void CopyFormatted(int fd, const char* format, va_list arguments) {
  char text[2048] = "";
  const int saved_errno = errno;
  va_list copy;
  va_copy(copy, arguments);
  vsnprintf(text, sizeof text, format, copy);  // NOLINT(clang-analyzer-security.*)
  va_end(copy);
  errno = saved_errno;
  Copy(fd, text, strlen(text));
}

static void CopyError(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (LookAt(STDERR_FILENO)) CopyFormatted(STDERR_FILENO, format, arguments);
  va_end(arguments);
}

// Only what the kernel has taken is known to be readable.
EXPORT ssize_t write(int fd, const void* bytes, size_t length) {
  const ssize_t written = NEXT(write)(fd, bytes, length);
  if (written > 0 && LookAt(fd)) Copy(fd, bytes, (size_t)written);
  return written;
}

EXPORT ssize_t writev(int fd, const struct iovec* parts, int count) {
  const ssize_t written = NEXT(writev)(fd, parts, count);
  for (size_t left = written > 0 && LookAt(fd) ? (size_t)written : 0; left > 0; ++parts) {
    const size_t length = parts->iov_len < left ? parts->iov_len : left;
    Copy(fd, parts->iov_base, length);
    left -= length;
  }
  return written;
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#undef fwrite_unlocked
#define HOOK_ITEMS(name)                                                                     \
  EXPORT size_t name(const void* items, size_t size, size_t count, FILE* stream) {           \
    if (size * count > 0 && LookAtStream(stream)) Copy(stream->_fileno, items, size* count); \
    return NEXT(name)(items, size, count, stream);                                           \
  }
HOOK_ITEMS(fwrite)
HOOK_ITEMS(fwrite_unlocked)

#define HOOK_TEXT(name)                                                  \
  EXPORT int name(const char* text, FILE* stream) {                      \
    if (LookAtStream(stream)) Copy(stream->_fileno, text, strlen(text)); \
    return NEXT(name)(text, stream);                                     \
  }
HOOK_TEXT(fputs)
HOOK_TEXT(fputs_unlocked)

#define HOOK_LETTER(name)                                                      \
  EXPORT int name(int letter, FILE* stream) {                                  \
    if (LookAtStream(stream)) Copy(stream->_fileno, &(char){(char)letter}, 1); \
    return NEXT(name)(letter, stream);                                         \
  }
HOOK_LETTER(fputc)
HOOK_LETTER(putc)

#define PRINT_BODY(call)       \
  va_list arguments;           \
  va_start(arguments, format); \
  const int length = call;     \
  va_end(arguments);           \
  return length
// NOLINTEND(bugprone-macro-parentheses)

// stdio.h has an inline function of that name.
EXPORT int PutChar(int letter) __asm__("putchar");
int PutChar(int letter) {
  if (LookAtStream(stdout)) Copy(stdout->_fileno, &(char){(char)letter}, 1);
  return NEXT(putc)(letter, stdout);
}

EXPORT int puts(const char* text) {
  if (LookAtStream(stdout)) {
    Copy(stdout->_fileno, text, strlen(text));
    Copy(stdout->_fileno, "\n", 1);
  }
  return NEXT(puts)(text);
}

static int Print(FILE* stream, const char* format, va_list arguments) {
  if (LookAtStream(stream)) CopyFormatted(stream->_fileno, format, arguments);
  return NEXT(vfprintf)(stream, format, arguments);
}

static int PrintChecked(FILE* stream, int flag, const char* format, va_list arguments) {
  if (LookAtStream(stream)) CopyFormatted(stream->_fileno, format, arguments);
  return NEXT(__vfprintf_chk)(stream, flag, format, arguments);
}

EXPORT int vfprintf(FILE* stream, const char* format, va_list arguments) {
  return Print(stream, format, arguments);
}

EXPORT int __vfprintf_chk(FILE* stream, int flag, const char* format, va_list arguments) {
  return PrintChecked(stream, flag, format, arguments);
}

EXPORT int fprintf(FILE* stream, const char* format, ...) {
  PRINT_BODY(Print(stream, format, arguments));
}
EXPORT int printf(const char* format, ...) { PRINT_BODY(Print(stdout, format, arguments)); }

EXPORT int __fprintf_chk(FILE* stream, int flag, const char* format, ...) {
  PRINT_BODY(PrintChecked(stream, flag, format, arguments));
}

EXPORT int __printf_chk(int flag, const char* format, ...) {
  PRINT_BODY(PrintChecked(stdout, flag, format, arguments));
}

// Progress bars ask this for their width, and tqdm looks nowhere else.
EXPORT int ioctl(int fd, unsigned long request, ...) {
  va_list rest;
  va_start(rest, request);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  const int result = NEXT(ioctl)(fd, request, argument);
  if (result == 0 || request != TIOCGWINSZ || errno != ENOTTY || argument == NULL) return result;
  const struct GivenStreams* given = OwnStreams();
  const bool is_piped = given->columns != 0 && IsGiven(fd, given);
  errno = ENOTTY;
  if (is_piped) *(struct winsize*)argument = (struct winsize){given->rows, given->columns};
  return is_piped ? 0 : result;
}

EXPORT void perror(const char* what) {
  CopyError(what != NULL && *what != '\0' ? "%s: %m\n" : "%m\n", what);
  NEXT(perror)(what);
}

EXPORT void __assert_fail(const char* condition, const char* file, unsigned line,
                          const char* function) {
  CopyError("%s: %s:%u: %s: Assertion `%s' failed.\n", program_invocation_short_name, file, line,
            function, condition);
  NEXT(__assert_fail)(condition, file, line, function);
  abort();
}
// NOLINTEND(bugprone-reserved-identifier,clang-analyzer-valist.Uninitialized)
