#pragma once

// Counts the optimizer's steps, without waiting for anything.

#include "in_rank/agent_core/python_api.h"

// For the first backward pass, which comes before its tap.
PYTHON_FUNCTION(NotePass);
// tap_backward(real, ...) also notes the pass with the journal library.
PYTHON_FUNCTION(TapBackward);
// tap_label(real, name, ...) stands before PyTorch's record_function, which labels each step.
PYTHON_FUNCTION(TapLabel);
// steps() gives their number, and the monotonic time of the last.
PYTHON_FUNCTION(Steps);
