#pragma once

#include "in_rank/agent_core/python_api.h"

// catch_crashes(): has a crash write its Python stack to the launcher, and then go to the handler
// that it has now. faulthandler must be registered for SIGURG. Enabling faulthandler instead would
// take it from a job that wants its own dump.
PYTHON_FUNCTION(CatchCrashes);
