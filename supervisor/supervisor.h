#pragma once

#include "supervisor/job_spec.h"

namespace rankrun {

// Runs the job to its end, explains that end, and returns the launcher's exit status.
int Supervise(const JobSpec& spec);

}  // namespace rankrun
