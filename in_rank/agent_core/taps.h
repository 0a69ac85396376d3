#pragma once

// How the agent learns what the job does. All of it is native code, so that the job's threads show
// no frame of ours in a traceback, profile or debugger.

#include "in_rank/agent_core/python_api.h"

// listen(awaited, sys, doc): hears Python's audit events, and returns a builtin to stand in for
// sys.exit. `awaited` is a list of (module, name). torch_hooks.on_defined is called when one of
// them exists.
PYTHON_FUNCTION(Listen);
// note_imports(asked_for): adds each imported module's name or file to this dict, and calls
// imports.note_settings before the first one that follows a change of variables or streams.
PYTHON_FUNCTION(NoteImports);
// tap(real, before, after, *arguments, **keywords): calls `real`. The other two are None, or name
// functions of torch_hooks, which get the caller's frame and the arguments.
PYTHON_FUNCTION(Tap);
// tap_steps(real, ...): tells the journal library of a backward pass, without waiting for
// anything.
PYTHON_FUNCTION(TapSteps);
// without_thread(real, ...): for calls that the kernel refuses to a process with threads.
PYTHON_FUNCTION(WithoutThread);
PYTHON_FUNCTION(AtExit);
