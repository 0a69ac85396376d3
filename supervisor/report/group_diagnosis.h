#pragma once

#include <vector>

#include "supervisor/policy/cause.h"
#include "supervisor/policy/detectors/group.h"

namespace rankrun {

// The `ranks`, `why` and `try` lines.
std::vector<Detail> Describe(const GroupProblem& problem, const std::vector<GroupSample>& samples,
                             int served_port);
std::vector<Detail> Describe(const UnreachablePeer& peer);
std::string DescribeOwnPort(int port, int given_port);

}  // namespace rankrun
