#pragma once

// What the preloaded library and the launcher say of files under --checkpoint-dir. Each call of the
// job's gets a connection of its own. One that changes something asks first, and tells afterwards.

#include <stdint.h>

#define SAVES_FOLDER_VARIABLE "RANKRUN_SAVES_FOLDER"  // with no link in it, and a final slash
#define SAVES_SOCKET_VARIABLE "RANKRUN_SAVES_SOCKET"  // an abstract name

// While NAME is written anew, what it held is .NAME with this ending.
#define KEPT_SAVE_ENDING ".rankrun-previous"

enum SaveOp {
  kSaveAsks = '?',  // to open, add, move or remove
  kSaveFailed = 'f',
  kSaveOpened = 'w',
  kSaveClosed = 'c',
  kSaveAdded = 'a',  // at one go: moved in or linked. A folder's path ends in a slash
  kSaveMoved = 'm',
  kSaveRemoved = 'x',
  kSaveRead = 'r',
  kSaveStep = 's'
};

enum SaveAnswer {
  kSaveGoOn = 'g',
  kSaveKeepOld = 'k',
  kSaveKeepBriefly = 'b',
  kSaveHold = 'h',  // the job is being stopped, and another answer follows
  kSaveRefused = 'n',
  kSaveEnoughReads = 'e'
};

enum SaveFlag {
  kSaveInBackground = 1,  // by a thread that does not train
  kSaveReplaces = 2,      // the data that is at `path`
  kSaveRemoves = 4,
  kSaveOpens = 8,
  kSaveTruncates = 16,
  kSaveKeptOld = 32,
  kSaveKeptBriefly = 64
};

struct SaveRecord {
  int32_t op;
  int32_t flags;
  int32_t pid;
  int32_t thread;
  int32_t owner;  // the same for all of one rank's writers
  int32_t fd;
  uint64_t inode;
  int64_t size;
  int64_t room;  // on the disk of a file that is to be emptied; -1 if that cannot be kept
  int64_t steps;
  // Below the folder. A longer path is cut.
  char path[512];
  char from[512];
};
