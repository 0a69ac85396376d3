#pragma once

// How a hook finds the function that the program would have called without this library.
// A file lists its hooks in a macro, and passes that to DEFINE_NEXT.

#include <dlfcn.h>
#include <errno.h>
#include <stddef.h>

#define EXPORT __attribute__((visibility("default")))

static inline void* FindNext(void** slot, const char* name) {
  void* next = __atomic_load_n(slot, __ATOMIC_RELAXED);
  if (next != NULL) return next;
  const int saved_errno = errno;
  next = dlsym(RTLD_NEXT, name);
  __atomic_store_n(slot, next, __ATOMIC_RELAXED);
  errno = saved_errno;
  return next;
}

#define NEXT(name) ((__typeof__(&(name)))FindNext(&next_##name, #name))

#define DECLARE_NEXT(name) static void* next_##name;
#define FIND_NEXT(name) FindNext(&next_##name, #name);
// All are found at the start: dlsym is not safe in a signal handler, or after a threaded fork.
#define DEFINE_NEXT(FOR_EACH) \
  FOR_EACH(DECLARE_NEXT)      \
  __attribute__((constructor)) static void FindAll(void) { FOR_EACH(FIND_NEXT) }
