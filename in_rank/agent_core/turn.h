#pragma once

// While the agent's Python runs, the job's main thread stands still and no garbage is collected. So
// the job drops nothing that the agent is holding, and none of its finalizers runs on our thread.
// All of these need the GIL.

#include <pthread.h>
#include <stdbool.h>

// On the main thread: at the start, and in the child of a fork.
void PrepareTurns(void);
void BeginTurn(void);
void EndTurn(void);
pthread_t MainThread(void);
// Has the main thread call this between two instructions. Returns whether it will.
bool QueueOnMainThread(int (*function)(void*));
// Whether this thread is inside that call, whose failure Python 3.8 prints once it is exiting.
bool IsQueueing(void);
// Whether it is the agent that the main thread waits for.
bool IsMainThreadHeld(void);
// It rises with each turn during or after which the main thread has run any Python.
long Holds(void);
