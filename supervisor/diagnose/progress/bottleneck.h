#pragma once

#include "supervisor/model/profile.h"

namespace rankrun {

// Splits the ranks' time, and finds what holds them up. Each must have been watched for some time.
Breakdown BreakDown(const std::vector<RankProfile>& profiles);

}  // namespace rankrun
