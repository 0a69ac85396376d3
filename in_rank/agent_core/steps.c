#include "in_rank/agent_core/steps.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

#include "in_rank/agent_core/gate.h"
#include "in_rank/agent_core/taps.h"

static long steps;
static bool has_passes, has_new_pass;  // some optimizers need none
static double stepped_at;

PYTHON_FUNCTION(NotePass) {
  has_passes = has_new_pass = true;
  return NONE();
}

PYTHON_FUNCTION(TapBackward) {
  static void (*note_step)(void);
  if (note_step == NULL) *(void**)&note_step = dlsym(RTLD_DEFAULT, "rankrun_note_step");
  if (note_step != NULL) note_step();
  has_passes = has_new_pass = true;
  return CallReal(args, 1, keywords);
}

PYTHON_FUNCTION(TapLabel) {
  static const char kOfStep[] = "Optimizer.step#";
  PyObject* name = PyTuple_GetItem(args, 1);
  const char* label = name != NULL ? PyUnicode_AsUTF8(name) : NULL;
  PyErr_Clear();
  // Optimizers that step together, or one within another, make one step.
  if (label != NULL && strncmp(label, kOfStep, sizeof kOfStep - 1) == 0 &&
      (has_new_pass || !has_passes)) {
    ++steps;
    has_new_pass = false;
    stepped_at = MonotonicSeconds();
  }
  return CallReal(args, 1, keywords);
}

PYTHON_FUNCTION(Steps) { return Py_BuildValue("ld", steps, stepped_at); }
