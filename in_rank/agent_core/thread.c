#include "in_rank/agent_core/thread.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "in_rank/agent_core/gate.h"
#include "in_rank/agent_core/link.h"
#include "in_rank/agent_core/turn.h"

enum {
  kStackBytes = 4 << 20,  // `ulimit -s` may be gigabytes
  kPatienceWithEventMilliseconds = 5000,
  kPatienceWithStopMilliseconds = 1000,
};

static PyObject *run, *answer;
static PyObject* events;
static pid_t
    owner;  // a fork that bypasses Python's handlers has no thread, and must not wait for it
static struct Gate gate;
static _Atomic bool should_run, is_running, is_retired;
static _Atomic long events_posted, events_served;
static _Atomic pid_t thread_id;
static double gil_wait;
static _Thread_local bool is_agent_thread;
static _Thread_local long awaited_event;

// Returns the milliseconds until the agent wants its next turn, or -1.
static int TakeTurn(const char* questions, long length) {
  BeginTurn();
  while (PyList_Size(events) > 0) {
    PyObject* event = PyObject_CallMethod(events, "pop", "i", 0);
    Py_DecRef(PyObject_Call(run, event, NULL));
    Py_DecRef(event);
    PyErr_Clear();
  }
  const long served = events_posted;
  PyObject* next = PyObject_CallFunction(answer, "N", PyBytes_FromStringAndSize(questions, length));
  const double seconds = next != NULL ? PyFloat_AsDouble(next) : -1;
  Py_DecRef(next);
  PyErr_Clear();
  EndTurn();
  events_served = served;
  WakeWaiters(&gate);
  return seconds < 0 ? -1 : (int)(seconds * 1000) + 1;
}

static bool LeavesNow(void) {
  pthread_mutex_lock(&gate.mutex);
  const bool leaves = is_retired || (!should_run && events_served == events_posted);
  if (leaves) is_running = false;
  pthread_cond_broadcast(&gate.changed);
  pthread_mutex_unlock(&gate.mutex);
  return leaves;
}

// Python's state for this thread lasts only while turns follow each other, so that at other times
// no list of threads has it.
static void* Run(__attribute__((unused)) void* nothing) {
  static int milliseconds = -1;
  is_agent_thread = true;
  thread_id = (pid_t)syscall(SYS_gettid);
  prctl(PR_SET_NAME, "rr-agent");
  PyThreadState* state = NULL;
  while (state != NULL || !LeavesNow()) {
    char questions[4096];
    const long length = AwaitLink(milliseconds, questions, sizeof questions);
    if (length < 0 || !Py_IsInitialized()) is_retired = true;
    const bool has_work = length > 0 || milliseconds >= 0 || events_served != events_posted;
    if (!Py_IsInitialized()) state = NULL;
    if (state == NULL && (is_retired || !has_work)) continue;
    const int gil_state = 1;  // PyGILState_UNLOCKED
    const double asked_at = MonotonicSeconds();
    state != NULL ? PyEval_RestoreThread(state) : (void)PyGILState_Ensure();
    gil_wait = MonotonicSeconds() - asked_at;
    state = PyThreadState_Get();
    // From 3.12 on, profilers and coverage hear all threads.
    if (PyThreadState_EnterTracing != NULL) PyThreadState_EnterTracing(state);
    if (!is_retired) milliseconds = TakeTurn(questions, length);
    if (PyThreadState_LeaveTracing != NULL) PyThreadState_LeaveTracing(state);
    if (milliseconds >= 0 && should_run && !is_retired) {
      PyEval_SaveThread();
    } else {
      state = NULL;
      PyGILState_Release(gil_state);
    }
  }
  return NULL;
}

static bool IsUsable(void) {
  return !is_retired && !is_agent_thread && owner == getpid() && Py_IsInitialized() && OpenLink();
}

void StartThread(void) {
  if (!IsUsable()) return;
  pthread_mutex_lock(&gate.mutex);
  should_run = true;
  if (!is_running) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, kStackBytes);
    // The job's signals must go on interrupting its own threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    is_running = pthread_create(&thread, &attributes, Run, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
  }
  pthread_mutex_unlock(&gate.mutex);
}

static bool HasStopped(void) { return !is_running || should_run; }

bool StopThread(void) {
  if (!is_running || !should_run || !IsUsable()) return false;
  should_run = false;
  WakeLink();
  AwaitWithoutGil(&gate, HasStopped, kPatienceWithStopMilliseconds);
  // The kernel counts it for a moment longer.
  for (int tries = 0; !is_running && tries < 10000 && syscall(SYS_tgkill, owner, thread_id, 0) == 0;
       ++tries)
    usleep(20);
  return true;
}

void RetireThread(void) {
  StopThread();
  is_retired = true;
}

bool IsAgentThread(void) { return is_agent_thread; }

PYTHON_FUNCTION(GilWait) { return Py_BuildValue("d", gil_wait); }

static bool IsServed(void) { return events_served >= awaited_event || !is_running; }

void HandOver(PyObject* event) {
  StartThread();
  if (event != NULL && is_running && IsUsable() && PyList_Append(events, event) == 0) {
    awaited_event = ++events_posted;
    WakeLink();
    AwaitWithoutGil(&gate, IsServed, kPatienceWithEventMilliseconds);
  }
  Py_DecRef(event);  // here, so that what it holds of the job's is freed on the job's thread
  PyErr_Clear();
}

// A child that a thread has forked ends with that thread, and ours must not keep it alive.
static void OnMainThreadExit(__attribute__((unused)) void* nothing) {
  is_retired = true;
  if (is_running && owner == getpid()) WakeLink();
}

static void ResetThread(void) {
  static pthread_key_t exit_key;
  if (events == NULL) pthread_key_create(&exit_key, OnMainThreadExit);
  pthread_setspecific(exit_key, run);
  events = PyList_New(0);
  owner = getpid();
  should_run = is_running = false;
  events_served = events_posted;
  ResetGate(&gate);
  PrepareTurns();
}

PYTHON_FUNCTION(PrepareThread) {
  if (!PyArg_ParseTuple(args, "OO", &run, &answer)) return NULL;
  Py_IncRef(args);
  ResetThread();
  return NONE();
}

static bool resumes_after_fork;
static PyObject* forking_frame;
static int deferrals;

// os.fork may count the threads after it has called the other handlers, which have their own
// frames.
static int Resume(__attribute__((unused)) void* nothing) {
  if (!resumes_after_fork ||
      (PyEval_GetFrame() != forking_frame && ++deferrals < 10000 && QueueOnMainThread(Resume)))
    return 0;
  resumes_after_fork = false;
  StartThread();
  return 0;
}

PYTHON_FUNCTION(BeforeFork) {
  if (StopThread()) resumes_after_fork = true;
  return NONE();
}

PYTHON_FUNCTION(AfterForkInParent) {
  forking_frame = PyEval_GetFrame();
  deferrals = 0;
  if (!pthread_equal(pthread_self(), MainThread()) || !QueueOnMainThread(Resume)) Resume(NULL);
  return NONE();
}

// The child connects, and gets a thread, only once it has something to send.
PYTHON_FUNCTION(AfterForkInChild) {
  resumes_after_fork = false;
  DisownLink();
  ResetThread();
  return NONE();
}
