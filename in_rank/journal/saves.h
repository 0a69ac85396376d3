#pragma once

// Tells the launcher what the job does under --checkpoint-dir. Without that flag it does nothing.
// Like the recorder, it keeps no descriptor between calls, and keeps errno.

#include <stdbool.h>
#include <stdint.h>

void ReadSavesSetting(void);
// In the head of the keeper's ring, where it outlasts a kill. NULL if there is none.
int64_t* SharedSteps(void);

// One call that may change something under the folder.
struct Change {
  int link;  // to the launcher, or -1 if it is none of its business
  int flags;
  // Of a file that has been given another name.
  int old_mode;
  char name[512];
};

// These wait for the launcher. If they return false, the call must fail with the errno they set.
bool MayOpen(struct Change* change, int base, const char* path, int flags);
// `from` is the name that the call takes away, and `to` the one that it makes. One may be NULL.
bool MayRelink(struct Change* change, int from_base, const char* from, int to_base, const char* to);

// These return `fd` or `result`.
int NoteOpened(struct Change* change, int fd, int flags);
int NoteRelinked(struct Change* change, int result, int from_base, const char* from, int to_base,
                 const char* to);

// True once for each file that this process has opened to write there.
bool IsBeingWritten(int fd);
struct Closing {
  unsigned long inode;
  long size;
  char name[512];  // if the file that it has replaced may go now
};
void NoteClosing(struct Closing* closing, int fd);
void NoteClosed(const struct Closing* closing, bool is_written);
