// The calls that can change a save, apart from those in hooks.c.

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdio_ext.h>
#include <string.h>

#include <unistd.h>

#include "in_rank/journal/interpose.h"
#include "in_rank/journal/saves.h"

// What a program that was built with _FORTIFY_SOURCE calls in place of open.
// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses)
int __open_2(const char* path, int flags);
int __open64_2(const char* path, int flags);
int __openat_2(int base, const char* path, int flags);
int __openat64_2(int base, const char* path, int flags);

// clang-format off
#define FOR_EACH_HOOK(DO) \
  DO(close) DO(fopen) DO(fopen64) DO(fclose) DO(__open_2) DO(__open64_2) DO(__openat_2) \
  DO(__openat64_2) DO(rename) DO(renameat) DO(renameat2) DO(link) DO(linkat) DO(symlink) \
  DO(symlinkat) DO(unlink) DO(unlinkat) DO(remove) DO(rmdir)
// clang-format on
DEFINE_NEXT(FOR_EACH_HOOK)

#define OPEN_BODY(name, base, ...)                                                                 \
  struct Change change;                                                                            \
  return MayOpen(&change, base, path, flags) ? NoteOpened(&change, NEXT(name)(__VA_ARGS__), flags) \
                                             : -1

EXPORT int __open_2(const char* path, int flags) { OPEN_BODY(__open_2, AT_FDCWD, path, flags); }
EXPORT int __open64_2(const char* path, int flags) { OPEN_BODY(__open64_2, AT_FDCWD, path, flags); }
EXPORT int __openat_2(int base, const char* path, int flags) {
  OPEN_BODY(__openat_2, base, base, path, flags);
}
EXPORT int __openat64_2(int base, const char* path, int flags) {
  OPEN_BODY(__openat64_2, base, base, path, flags);
}
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)

static FILE* OpenStream(FILE* (*next)(const char*, const char*), const char* path,
                        const char* mode) {
  const int flags = mode[0] == 'r' ? O_RDONLY
                    : mode[0] == 'w'
                        ? O_WRONLY | O_CREAT | O_TRUNC | (strchr(mode, 'x') ? O_EXCL : 0)
                        : O_WRONLY | O_APPEND;
  struct Change change;
  if (!MayOpen(&change, AT_FDCWD, path, flags)) return NULL;
  FILE* stream = next(path, mode);
  NoteOpened(&change, stream != NULL ? stream->_fileno : -1, flags);
  return stream;
}

EXPORT FILE* fopen(const char* path, const char* mode) {
  return OpenStream(NEXT(fopen), path, mode);
}

EXPORT FILE* fopen64(const char* path, const char* mode) {
  return OpenStream(NEXT(fopen64), path, mode);
}

// It reports afterwards, since closing is when a network file system writes the most.
__attribute__((noinline)) static int CloseAndReport(int fd, FILE* stream) {
  struct Closing closing;
  NoteClosing(&closing, fd);
  if (stream != NULL) closing.size += (long)__fpending(stream);
  const int result = stream != NULL ? NEXT(fclose)(stream) : NEXT(close)(fd);
  NoteClosed(&closing, result == 0);
  return result;
}

EXPORT int close(int fd) { return IsBeingWritten(fd) ? CloseAndReport(fd, NULL) : NEXT(close)(fd); }

EXPORT int fclose(FILE* stream) {
  const int fd = stream->_fileno;  // fileno() sets errno for a stream that has none
  return IsBeingWritten(fd) ? CloseAndReport(fd, stream) : NEXT(fclose)(stream);
}

#define RELINK_BODY(call, ...) \
  struct Change change;        \
  return MayRelink(&change, __VA_ARGS__) ? NoteRelinked(&change, call, __VA_ARGS__) : -1

EXPORT int rename(const char* from, const char* to) {
  RELINK_BODY(NEXT(rename)(from, to), AT_FDCWD, from, AT_FDCWD, to);
}

EXPORT int renameat(int from_base, const char* from, int to_base, const char* to) {
  RELINK_BODY(NEXT(renameat)(from_base, from, to_base, to), from_base, from, to_base, to);
}

EXPORT int renameat2(int from_base, const char* from, int to_base, const char* to, unsigned flags) {
  RELINK_BODY(NEXT(renameat2)(from_base, from, to_base, to, flags), from_base, from, to_base, to);
}

EXPORT int link(const char* from, const char* to) {
  RELINK_BODY(NEXT(link)(from, to), AT_FDCWD, NULL, AT_FDCWD, to);
}

EXPORT int linkat(int from_base, const char* from, int to_base, const char* to, int flags) {
  RELINK_BODY(NEXT(linkat)(from_base, from, to_base, to, flags), AT_FDCWD, NULL, to_base, to);
}

EXPORT int symlink(const char* target, const char* to) {
  RELINK_BODY(NEXT(symlink)(target, to), AT_FDCWD, NULL, AT_FDCWD, to);
}

EXPORT int symlinkat(const char* target, int base, const char* to) {
  RELINK_BODY(NEXT(symlinkat)(target, base, to), AT_FDCWD, NULL, base, to);
}

EXPORT int unlink(const char* path) {
  RELINK_BODY(NEXT(unlink)(path), AT_FDCWD, path, AT_FDCWD, NULL);
}

EXPORT int unlinkat(int base, const char* path, int flags) {
  RELINK_BODY(NEXT(unlinkat)(base, path, flags), base, path, AT_FDCWD, NULL);
}

EXPORT int remove(const char* path) {
  RELINK_BODY(NEXT(remove)(path), AT_FDCWD, path, AT_FDCWD, NULL);
}

EXPORT int rmdir(const char* path) {
  RELINK_BODY(NEXT(rmdir)(path), AT_FDCWD, path, AT_FDCWD, NULL);
}
