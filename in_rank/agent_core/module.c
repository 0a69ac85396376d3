// The agent's native core, as Python sees it. python/agent/core.pyi has the signatures.

#include <dlfcn.h>
#include <sys/resource.h>

#include "in_rank/agent_core/crashes.h"
#include "in_rank/agent_core/library_path.h"
#include "in_rank/agent_core/link.h"
#include "in_rank/agent_core/steps.h"
#include "in_rank/agent_core/taps.h"
#include "in_rank/agent_core/thread.h"
#include "in_rank/agent_core/turn.h"

static PYTHON_FUNCTION(Start) {
  StartThread();
  return NONE();
}

static PYTHON_FUNCTION(Stop) {
  StopThread();
  return NONE();
}

static PYTHON_FUNCTION(Connect) {
  const char* folder = NULL;
  return PyArg_ParseTuple(args, "y", &folder) ? PyLong_FromLong(ConnectLink(folder)) : NULL;
}

static PYTHON_FUNCTION(Send) {
  const char* message = NULL;
  ssize_t length = 0;
  if (!PyArg_ParseTuple(args, "y#", &message, &length)) return NULL;
  SendOnLink(message, (size_t)length);
  return NONE();
}

static PYTHON_FUNCTION(MainThreadId) { return Py_BuildValue("k", (unsigned long)MainThread()); }

static PYTHON_FUNCTION(HoldsMainThread) { return PyBool_FromLong(IsMainThreadHeld()); }

static PYTHON_FUNCTION(CountHolds) { return PyLong_FromLong(Holds()); }

static PYTHON_FUNCTION(IsUsers) {
  const char* file = NULL;
  return PyArg_ParseTuple(args, "y", &file) ? PyBool_FromLong(PathInLibrary(file) == NULL) : NULL;
}

// The objects in a frame's array of variables, by their place. agent/stacks.py knows where it is.
static PYTHON_FUNCTION(SlotsAt) {
  PyObject* frame = NULL;
  long pointer_at = 0, offset = 0, count = 0;
  if (!PyArg_ParseTuple(args, "Olll", &frame, &pointer_at, &offset, &count)) return NULL;
  PyObject* found = PyDict_New();
  const char* start = pointer_at > 0 ? *(char**)((char*)frame + pointer_at) : (char*)frame;
  for (long at = 0; found != NULL && at < count; ++at) {
    PyObject* value = ((PyObject* const*)(start + offset))[at];
    PyObject* place = value != NULL ? PyLong_FromLong(at) : NULL;
    if (place != NULL) PyDict_SetItem(found, place, value);
    Py_DecRef(place);
  }
  return found;
}

// These two spare the agent the modules resource and ctypes, which a file of the user's may shadow.
static PYTHON_FUNCTION(PageFaults) {
  struct rusage usage = {0};
  getrusage(RUSAGE_THREAD, &usage);
  return PyLong_FromLong(usage.ru_minflt);
}

// The bytes that glibc's malloc has handed out, and those that it keeps. None before glibc 2.33.
static PYTHON_FUNCTION(Heap) {
  struct Figures {
    size_t sizes[10];
  } (*ask)(void) = dlsym(RTLD_DEFAULT, "mallinfo2");
  if (ask == NULL) return NONE();
  const struct Figures heap = ask();
  return Py_BuildValue("kk", heap.sizes[4] + heap.sizes[7], heap.sizes[8]);
}

static PyMethodDef functions[] = {
    {"prepare_thread", PrepareThread},
    {"start_thread", Start},
    {"stop_thread", Stop},
    {"before_fork", BeforeFork},
    {"after_fork_in_parent", AfterForkInParent},
    {"after_fork_in_child", AfterForkInChild},
    {"connect", Connect},
    {"send", Send},
    {"catch_crashes", CatchCrashes},
    {"tap_interpreter", TapInterpreter},
    {"debug_with", DebugWith},
    {"note_imports", NoteImports},
    {"tap", Tap},
    {"note_pass", NotePass},
    {"tap_backward", TapBackward},
    {"tap_label", TapLabel},
    {"steps", Steps},
    {"gil_wait", GilWait},
    {"without_thread", WithoutThread},
    {"at_exit", AtExit},
    {"main_thread", MainThreadId},
    {"holds_main_thread", HoldsMainThread},
    {"count_holds", CountHolds},
    {"is_users", IsUsers},
    {"slots_at", SlotsAt},
    {"page_faults", PageFaults},
    {"heap", Heap},
};

// Puts the functions into the module that the caller's globals have as `core`. It does so only
// once, since a subinterpreter runs sitecustomize too.
__attribute__((visibility("default"))) int rankrun_fill_core(void) {
  static _Atomic bool has_filled;
  if (has_filled) return 0;
  has_filled = true;
  const int gil_state = PyGILState_Ensure();
  PyObject* core = PyObject_CallMethod(PyEval_GetGlobals(), "get", "s", "core");
  for (size_t at = 0; at < sizeof functions / sizeof *functions; ++at) {
    functions[at].flags = kTakesTupleAndKeywords;
    PyObject* function = PyCFunction_NewEx(&functions[at], NULL, NULL);
    PyDict_SetItemString(PyModule_GetDict(core), functions[at].name, function);
    Py_DecRef(function);
  }
  Py_DecRef(core);
  PyGILState_Release(gil_state);
  return 1;
}
