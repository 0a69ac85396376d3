#pragma once

// What the preloaded library tells the launcher of files under --checkpoint-dir, through a FIFO.

#include <stdint.h>

#define SAVES_FOLDER_VARIABLE "RANKRUN_SAVES_FOLDER"  // with no link in it, and a final slash
#define SAVES_FIFO_VARIABLE "RANKRUN_SAVES_FIFO"
#define SAVES_FIFO_NAME "saves"  // in the run's folder

enum SaveOp {
  kSaveOpened = 'w',
  kSaveClosed = 'c',
  kSaveRead = 'r',
  kSaveMoved = 'm',
  kSaveMovedFolder = 'd'
};

// It is small enough to be written in one piece.
struct SaveRecord {
  int32_t op;
  int32_t pid;
  int32_t fd;
  int32_t unused;
  uint64_t inode;
  int64_t size;
  char path[480];  // below the folder; a longer one is cut
};
