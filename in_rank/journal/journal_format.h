#pragma once

// What the preloaded library and the launcher agree on. It is C, so that both can include it.
//
// A record is "OP KIND RANK TOKEN DEVICE INODE BIRTH PATH$" between two NULs. The $ shows that a
// full disk did not cut it short. BIRTH is in nanoseconds since the epoch, or 0 if unknown.
// For System V objects DEVICE is the IPC namespace, INODE the id, and PATH the key.

#include <stdbool.h>
#include <string.h>

// "RANK:PATH". Directly after RANK may come ",DESCRIPTOR,INODE" of the launcher's file of output
// rings, and then its own descriptor of the journal, as a path in /proc, which still works when the
// folder was deleted.
#define JOURNAL_VARIABLE "RANKRUN_JOURNAL"
// "FOLDER:LOCAL_RANK:RUN_FOLDER", where FOLDER has the agent's sitecustomize.py.
#define AGENT_VARIABLE "RANKRUN_AGENT"
#define RANKRUN_JOURNAL_LIBRARY "librankrun-journal.so"
#define SHM_FOLDER "/dev/shm/"

// An intent precedes the call, so that a SIGKILL directly after it cannot lose the object. One
// of the other two, with the same token, follows it.
enum JournalOp { kJournalIntent = '?', kJournalCreated = '+', kJournalFailed = '-' };

// A record that cannot be written sets this bit of the journal's mode, which needs no disk space.
enum { kJournalLostRecord = 0100 };

// Notes are records of other kinds, which name nothing to remove. Older releases skip them.
enum JournalNote {
  kNoteOwnFile = 'f',         // an ordinary file that the job made in /dev/shm
  kNoteSetUser = 'u',         // PATH is the pid that had last used the semaphore set INODE at BIRTH
  kNoteLibraryDropped = 'e',  // the rest say why objects may be unrecorded
  kNoteUserChanged = 'o',
  kNoteStaticProgram = 'x',
  kNoteRecordLost = 'w',
};

enum IpcKind {
  kIpcSharedMemory = 'm',
  kIpcSemaphore = 's',
  kIpcTempFolder = 'd',
  kIpcTempFile = 't',
  kIpcSysvMemory = 'M',
  kIpcSysvSemaphores = 'S',
};

// In a pattern, # is one or more digits, ? one letter, digit or underscore, and * all the rest.
static inline bool FitsPattern(const char* name, const char* pattern) {
  for (; *pattern != '*'; ++pattern) {
    size_t length = *name == *pattern ? 1 : 0;
    if (*pattern == '\0') return *name == '\0';
    if (*pattern == '#') length = strspn(name, "0123456789");
    if (*pattern == '?') {
      length = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_") > 0;
    }
    if (length == 0) return false;
    name += length;
  }
  return strchr(name, '/') == 0;
}

// Names whose first number is their creator's pid.
static inline bool BearsPid(const char* name) {
  return FitsPattern(name, "torch_#_#") || FitsPattern(name, "torch_#_#_#") ||
         FitsPattern(name, "__KMP_REGISTERED_LIB_#") ||
         FitsPattern(name, "__KMP_REGISTERED_LIB_#_#");
}

static inline bool IsNcclSegment(const char* name) {
  return FitsPattern(name, "nccl-??????") || FitsPattern(name, "nccl-shm-*");
}

static inline bool IsOpenMpiSegment(const char* name) {
  return FitsPattern(name, "sm_segment.*") || FitsPattern(name, "vader_segment.*") ||
         FitsPattern(name, "osc_sm.*") || FitsPattern(name, "osc_rdma.*");
}

static inline bool IsLibraryTempFolder(const char* name) {
  return FitsPattern(name, "pymp-????????") || FitsPattern(name, "torch-shm-dir-??????") ||
         FitsPattern(name, "torchelastic_????????");
}

// torch.multiprocessing.spawn leaves one for each child that has raised.
static inline bool IsLibraryTempFile(const char* name) {
  return FitsPattern(name, "pytorch-errorfile-????????.pickle");
}
