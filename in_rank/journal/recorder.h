#pragma once

// Writes journal records from inside the job's processes. It keeps no descriptor, lock or buffer
// between calls, which makes it safe across fork, threads and signal handlers. It keeps errno.

#include <stdbool.h>
#include <stdint.h>

#include "in_rank/journal/journal_format.h"

enum { kLongestPath = 1024 };

struct Creation {
  enum IpcKind kind;
  uint64_t token;
  char path[kLongestPath];
};

// Call before trying to create `prefix` + `name`. False if there is nothing to record, as when
// the object exists already.
bool BeginCreation(struct Creation* creation, enum IpcKind kind, const char* prefix,
                   const char* name);
// `fd` is the new object's, or -1.
void EndCreation(const struct Creation* creation, bool created, int fd);

// For an object whose name the call itself chose.
void RecordCreated(enum IpcKind kind, const char* path, int fd);
void RecordOwnFile(int fd);
void RecordSetUser(int id, int pid);
void RecordGap(enum JournalNote reason);
// JOURNAL_VARIABLE's value, or NULL if this process is not the job's.
const char* Setting(void);
bool IsRecording(void);
uint64_t BeginSysv(enum IpcKind kind, int key);
void EndSysv(enum IpcKind kind, uint64_t token, int id, int key);
// Returns the end of the digits. It is safe in a signal handler, as sprintf is not.
char* PutNumber(char* out, uint64_t number);
