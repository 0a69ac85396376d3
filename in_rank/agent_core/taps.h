#pragma once

// How the agent learns what the job does. All of it is native code, so that the job's threads show
// no frame of ours in a traceback, profile or debugger.

#include "in_rank/agent_core/python_api.h"

// Adds an audit hook, and returns a builtin to stand in for sys.exit. `on_defined` is called when
// one of the awaited pairs of module and name exists.
PYTHON_FUNCTION(TapInterpreter);
// For --pdb. `on_failure` gets an exception that the process is about to leave by, and whether that
// is uncaught. It runs on the job's own thread.
PYTHON_FUNCTION(DebugWith);
// Adds each imported module's name or file to a dict. `on_change` is called before the first one
// that follows a change of variables or streams.
PYTHON_FUNCTION(NoteImports);
// Calls `real` between two handlers, which get the caller's frame and the arguments.
PYTHON_FUNCTION(Tap);
// For calls that the kernel refuses to a process with threads.
PYTHON_FUNCTION(WithoutThread);
PYTHON_FUNCTION(AtExit);

// Calls the first of `args` with those from `first` on.
PyObject* CallReal(PyObject* args, ssize_t first, PyObject* keywords);
