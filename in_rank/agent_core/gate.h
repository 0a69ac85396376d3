#pragma once

// Where a thread of the job waits for the agent's, for a bounded time.

#include <pthread.h>
#include <stdbool.h>
#include <time.h>

#include "in_rank/agent_core/python_api.h"

struct Gate {
  pthread_mutex_t mutex;
  pthread_cond_t changed;
};

static inline double MonotonicSeconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

// Also after a fork, when a thread that is gone may hold it.
static inline void ResetGate(struct Gate* gate) {
  pthread_condattr_t monotonic;
  pthread_condattr_init(&monotonic);
  pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
  pthread_mutex_init(&gate->mutex, NULL);
  pthread_cond_init(&gate->changed, &monotonic);
}

// After a change to what a condition depends on.
static inline void WakeWaiters(struct Gate* gate) {
  pthread_mutex_lock(&gate->mutex);
  pthread_cond_broadcast(&gate->changed);
  pthread_mutex_unlock(&gate->mutex);
}

// Returns whether the condition came to hold.
static inline bool AwaitWithoutGil(struct Gate* gate, bool (*condition)(void), long milliseconds) {
  struct timespec end;
  clock_gettime(CLOCK_MONOTONIC, &end);
  end.tv_nsec += milliseconds * 1000000;
  end.tv_sec += end.tv_nsec / 1000000000;
  end.tv_nsec %= 1000000000;
  PyThreadState* state = PyEval_SaveThread();
  pthread_mutex_lock(&gate->mutex);
  bool holds = false;
  while (!(holds = condition()) &&
         pthread_cond_timedwait(&gate->changed, &gate->mutex, &end) == 0) {
  }
  pthread_mutex_unlock(&gate->mutex);
  PyEval_RestoreThread(state);
  return holds;
}
