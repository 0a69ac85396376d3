#pragma once

// Tells the launcher what the job does under --checkpoint-dir. Without that flag it does nothing.

void ReadSavesSetting(void);
// Returns `fd`, and keeps errno.
int NoteOpened(int fd, int flags);
