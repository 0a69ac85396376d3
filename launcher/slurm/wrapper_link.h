#pragma once

// Between `rankrun slurm` and its launchers, which are the same program. srun can neither pass on a
// SIGTERM gently nor tell a cause from its consequences, so each launcher connects to the wrapper.
// It sends the wrapper's secret and, at its end, "STATUS IS_CAUSE", a line each. The wrapper sends
// signal numbers, a byte each.

#include "base/fd.h"
#include "host/environment.h"
#include "supervisor/model/plan.h"

namespace rankrun {

// Holds "PORT:SECRET".
inline constexpr const char* kWrapperVariable = "RANKRUN_SLURM_WRAPPER";

// Empty without a wrapper, or if it cannot be reached. Takes the variable out of `environment`.
Fd ConnectToWrapper(Environment& environment);
void SendVerdictToWrapper(const Fd& link, const Verdict& verdict);

}  // namespace rankrun
