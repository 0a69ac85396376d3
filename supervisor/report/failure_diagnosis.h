#pragma once

// The words for what the agents have seen of a failure.

#include <vector>

#include "supervisor/policy/events.h"
#include "supervisor/policy/stacks.h"

namespace rankrun {

// `ends` if its grace is over.
Cause DescribeStuckExit(const RankStack& stack, const PythonFailure& failure, Duration grace,
                        bool ends);
std::vector<Detail> Describe(const FailedWrite& write);
// `frames` are those of its dump.
void AddCrashedLoader(const CrashedLoader& loader, const std::vector<Frame>& frames,
                      Evidence& evidence);

}  // namespace rankrun
