#include "in_rank/agent_core/turn.h"

#include <limits.h>

#include "in_rank/agent_core/gate.h"
#include "in_rank/agent_core/python_api.h"

// The agent may be waiting for a disk, or for a lock that the main thread holds.
enum { kLongestTurnMilliseconds = 500 };

static PyObject* gc;
static pthread_t main_thread;
static struct Gate gate;
static _Atomic bool is_turn;
static bool is_hold_queued;
static bool is_held;
static long holds;
static _Thread_local bool is_queueing;
static long own_threshold;  // the job's

static long Threshold(void) {
  PyObject* thresholds = PyObject_CallMethod(gc, "get_threshold", NULL);
  const long first = thresholds != NULL ? PyLong_AsLong(PyTuple_GetItem(thresholds, 0)) : 0;
  Py_DecRef(thresholds);
  return first;
}

static void SetThreshold(long first) {
  Py_DecRef(PyObject_CallMethod(gc, "set_threshold", "l", first));
  PyErr_Clear();
}

static bool IsOver(void) { return !is_turn; }

// Python calls this on the main thread, between two instructions.
static int Hold(__attribute__((unused)) void* nothing) {
  is_hold_queued = false;
  ++holds;
  if (!is_turn) return 0;
  is_held = true;
  // By the time that this thread has the GIL again, the next turn may have begun.
  if (!AwaitWithoutGil(&gate, IsOver, kLongestTurnMilliseconds)) EndTurn();
  is_held = false;
  return 0;
}

void PrepareTurns(void) {
  if (gc == NULL) gc = PyImport_ImportModule("gc");
  main_thread = pthread_self();
  ResetGate(&gate);
  is_held = false;
  EndTurn();
}

void BeginTurn(void) {
  // Reading and setting the threshold makes tuples, and one of those could start a collection.
  PyObject* was_enabled = PyObject_CallMethod(gc, "isenabled", NULL);
  Py_DecRef(PyObject_CallMethod(gc, "disable", NULL));
  // Unlike gc.disable(), this value shows whether another thread has made its own choice since.
  own_threshold = Threshold();
  SetThreshold(INT_MAX);
  if (was_enabled != NULL && PyLong_AsLong(was_enabled) == 1)
    Py_DecRef(PyObject_CallMethod(gc, "enable", NULL));
  Py_DecRef(was_enabled);
  is_turn = true;
  if (!is_hold_queued) is_hold_queued = QueueOnMainThread(Hold);
}

void EndTurn(void) {
  if (!is_turn) return;
  if (Threshold() == INT_MAX) SetThreshold(own_threshold);
  is_turn = false;
  WakeWaiters(&gate);
}

pthread_t MainThread(void) { return main_thread; }

bool QueueOnMainThread(int (*function)(void*)) {
  is_queueing = true;
  const bool is_queued = Py_AddPendingCall(function, NULL) == 0;
  is_queueing = false;
  return is_queued;
}

bool IsQueueing(void) { return is_queueing; }

bool IsMainThreadHeld(void) { return is_held; }

long Holds(void) { return holds; }
