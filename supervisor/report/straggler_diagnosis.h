#pragma once

#include "supervisor/policy/cause.h"
#include "supervisor/policy/detectors/straggler.h"

namespace rankrun {

Cause Describe(const Straggler& straggler);

}  // namespace rankrun
