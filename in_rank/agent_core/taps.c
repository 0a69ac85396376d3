#include "in_rank/agent_core/taps.h"

#include <stdint.h>
#include <string.h>
#include <unistd.h>

#include "in_rank/agent_core/link.h"
#include "in_rank/agent_core/thread.h"
#include "in_rank/agent_core/turn.h"

static PyObject *awaited, *on_defined, *on_uncaught, *on_exit_call;
static PyObject *asked_for, *on_change;
static PyObject *real_exit, *on_failure;

static bool IsAnyAwaitedDefined(void) {
  for (ssize_t at = 0; at < PyList_Size(awaited); ++at) {
    PyObject* wanted = PyList_GetItem(awaited, at);
    PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), PyTuple_GetItem(wanted, 0));
    PyObject* names = module != NULL ? PyModule_GetDict(module) : NULL;
    if (names != NULL && PyDict_GetItem(names, PyTuple_GetItem(wanted, 1)) != NULL) return true;
  }
  return false;
}

// setenv makes a new string for each new value.
static uintptr_t FingerprintOfSettings(void) {
  uintptr_t print =
      (uintptr_t)PySys_GetObject("stdout") * 31 + (uintptr_t)PySys_GetObject("stderr");
  for (char** entry = environ; entry != NULL && *entry != NULL; ++entry)
    print = print * 31 + (uintptr_t)*entry;
  return print;
}

static void NoteImport(PyObject* name_or_file) {
  static uintptr_t last_print;
  if (name_or_file == NULL) return;
  if (FingerprintOfSettings() != last_print) {
    last_print = FingerprintOfSettings();
    HandOver(Py_BuildValue("(O)", on_change));
  }
  PyDict_SetItem(asked_for, name_or_file, Py_None);
}

static void OnImport(PyObject* arguments) {
  if (IsAnyAwaitedDefined()) HandOver(Py_BuildValue("(O)", on_defined));
  if (asked_for != NULL) NoteImport(PyTuple_GetItem(arguments, 0));
}

// importlib.import_module raises no import event, but executes the module's code.
static void OnExec(PyObject* arguments) {
  if (asked_for == NULL) return;
  PyObject* file = PyObject_GetAttrString(PyTuple_GetItem(arguments, 0), "co_filename");
  NoteImport(file);
  Py_DecRef(file);
}

static void OfferToDebugger(PyObject* error, bool is_uncaught) {
  if (on_failure == NULL || error == NULL) return;
  Py_DecRef(PyObject_CallFunction(on_failure, "Oi", error, is_uncaught));
  PyErr_Clear();
}

// So that Ctrl-C looks for a prompt only where there may be one.
static void OnDebugger(__attribute__((unused)) PyObject* arguments) {
  static const char kMessage[] = "\x1e{\"kind\":\"has_debugger\"}\n";
  SendOnLink(kMessage, sizeof kMessage - 1);
}

static void OnUncaught(PyObject* arguments) {
  OfferToDebugger(PyTuple_GetItem(arguments, 2), true);
  HandOver(Py_BuildValue("OO", on_uncaught, PyTuple_GetItem(arguments, 2)));
}

// As WithoutThread, for a program that reaches those calls through ctypes.
static void OnSymbol(PyObject* arguments) {
  PyObject* library = NULL;
  const char* name = "";
  if (PyArg_ParseTuple(arguments, "Os", &library, &name) &&
      (strcmp(name, "unshare") == 0 || strcmp(name, "setns") == 0))
    StopThread();
}

// Python calls this for every id() and open(), so most events must cost next to nothing.
static int OnAudit(const char* event, PyObject* arguments, __attribute__((unused)) void* nothing) {
  void (*handler)(PyObject*) = strcmp(event, "import") == 0           ? OnImport
                               : strcmp(event, "exec") == 0           ? OnExec
                               : strcmp(event, "sys.excepthook") == 0 ? OnUncaught
                               : strcmp(event, "ctypes.dlsym") == 0   ? OnSymbol
                               : strcmp(event, "pdb.Pdb") == 0        ? OnDebugger
                                                                      : NULL;
  if (handler == OnUncaught && IsQueueing()) {
    PyErr_SetNone(PyExc_RuntimeError);  // by which an audit hook keeps an error from being printed
    return -1;
  }
  if (handler == NULL || IsAgentThread() || !Py_IsInitialized() ||
      (PyInterpreterState_Get != NULL && PyInterpreterState_Get() != PyInterpreterState_Main()))
    return 0;
  handler(arguments);
  PyErr_Clear();
  return 0;
}

// Covers `except Exception: log(); sys.exit(1)`, whose exception nothing else sees.
static PYTHON_FUNCTION(Exit) {
  PyObject* status = PyTuple_Size(args) == 1 ? PyTuple_GetItem(args, 0) : Py_None;
  PyObject* zero = PyLong_FromLong(0);
  if (status != Py_None && status != zero) {
    PyObject *type = NULL, *error = NULL, *trace = NULL;
    PyErr_GetExcInfo(&type, &error, &trace);
    OfferToDebugger(error, false);
    HandOver(Py_BuildValue("OOO", on_exit_call, status, error ? error : Py_None));
    Py_DecRef(type);
    Py_DecRef(error);
    Py_DecRef(trace);
  }
  Py_DecRef(zero);
  return PyObject_Call(real_exit, args, keywords);
}

PYTHON_FUNCTION(TapInterpreter) {
  static PyMethodDef exit = {"exit", Exit, kTakesTupleAndKeywords};
  PyObject* sys = NULL;
  if (!PyArg_ParseTuple(args, "OOOOOs", &awaited, &on_defined, &on_uncaught, &on_exit_call, &sys,
                        &exit.doc))
    return NULL;
  Py_IncRef(args);
  Py_IncRef(real_exit = PySys_GetObject("exit"));
  if (PySys_AddAuditHook(OnAudit, NULL) != 0) return NULL;
  return PyCFunction_NewEx(&exit, sys, PyObject_GetAttrString(sys, "__name__"));
}

PYTHON_FUNCTION(DebugWith) {
  Py_IncRef(on_failure = PyTuple_GetItem(args, 0));
  return NONE();
}

PYTHON_FUNCTION(NoteImports) {
  if (!PyArg_ParseTuple(args, "OO", &asked_for, &on_change)) return NULL;
  Py_IncRef(args);
  return NONE();
}

PyObject* CallReal(PyObject* args, ssize_t first, PyObject* keywords) {
  PyObject* rest = PyTuple_GetSlice(args, first, PyTuple_Size(args));
  PyObject* result = rest != NULL ? PyObject_Call(PyTuple_GetItem(args, 0), rest, keywords) : NULL;
  Py_DecRef(rest);
  return result;
}

static void HandOverCall(PyObject* handler, PyObject* args) {
  if (handler == Py_None) return;
  PyObject* caller = PyEval_GetFrame();
  HandOver(Py_BuildValue("OON", handler, caller != NULL ? caller : Py_None,
                         PyTuple_GetSlice(args, 3, PyTuple_Size(args))));
}

PYTHON_FUNCTION(Tap) {
  HandOverCall(PyTuple_GetItem(args, 1), args);
  PyObject* result = CallReal(args, 3, keywords);
  if (result != NULL) HandOverCall(PyTuple_GetItem(args, 2), args);
  return result;
}

PYTHON_FUNCTION(WithoutThread) {
  const bool had_thread = StopThread();
  PyObject* result = CallReal(args, 1, keywords);
  if (had_thread) StartThread();
  return result;
}

PYTHON_FUNCTION(AtExit) {
  if (IsLinkConnected()) {
    static const char kMessage[] = "\x1e{\"kind\":\"bye\"}\n";
    SendOnLink(kMessage, sizeof kMessage - 1);
  }
  RetireThread();
  return NONE();
}
