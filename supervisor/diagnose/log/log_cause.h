#pragma once

// Finds the first cause among the failures of a log, and has it explained as a live one is.

#include "supervisor/diagnose/log/log_run.h"
#include "supervisor/model/cause.h"

namespace rankrun {

// Nothing if the run shows no failure.
std::optional<Cause> ExplainLog(const LogRun& run);

}  // namespace rankrun
