#pragma once

#include "launcher/options/settings.h"

namespace rankrun {

// Fills in from Slurm what the user left open, and refuses a step whose layout does not fit.
Status ApplySlurmDefaults(Settings& settings);

}  // namespace rankrun
