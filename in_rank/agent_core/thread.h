#pragma once

// The thread on which all of the agent's Python runs, where no tracer, profiler, debugger, compiler
// or signal handler of the job's can meet it. While it sleeps, Python does not know of it.
// All of these need the GIL.

#include <stdbool.h>

#include "in_rank/agent_core/python_api.h"

// The thread calls run(*event) for each event, and answer(questions) when the launcher asks or a
// time has come. The latter returns the seconds until the next, or -1.
PYTHON_FUNCTION(PrepareThread);
void StartThread(void);
// Returns whether there was one. The next event starts it again.
bool StopThread(void);
// For good, before Python ends its threads where they stand. Inside PyTorch that would abort.
void RetireThread(void);
bool IsAgentThread(void);
// The seconds for which this turn has waited for the GIL.
PYTHON_FUNCTION(GilWait);
// Takes a tuple of a function and its arguments, and returns once the agent's thread has called it.
void HandOver(PyObject* event);

// For os.register_at_fork. Python warns of a fork in a process with threads, so ours steps aside.
PYTHON_FUNCTION(BeforeFork);
PYTHON_FUNCTION(AfterForkInParent);
PYTHON_FUNCTION(AfterForkInChild);
