#pragma once

// The agent's two descriptors: its socket to the launcher, and the alarm that wakes its thread.
// A job may close them and use their numbers again, so each use first checks that it has not.

#include <stdbool.h>
#include <stddef.h>

// Makes them, if this process has none yet. Returns whether they are ours.
bool OpenLink(void);
// Returns the socket, or -1.
int ConnectLink(const char* run_folder);
bool IsLinkConnected(void);
// Also for flight_recorder/, from its own thread.
__attribute__((visibility("default"))) void SendOnLink(const char* message, size_t length);
void WakeLink(void);
// Waits for WakeLink, questions or that many milliseconds (-1: for ever). Returns the length of the
// questions, or -1 once the link is lost.
long AwaitLink(int milliseconds, char* questions, size_t room);
// After a fork. The socket keeps its number, which faulthandler writes to.
void DisownLink(void);
