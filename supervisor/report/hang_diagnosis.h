#pragma once

#include <string>

#include "supervisor/policy/cause.h"
#include "supervisor/policy/detectors/hang.h"

namespace rankrun {

Cause Describe(const Hang& hang);
// The stacks of a hung job, and what is said above them.
std::string FormatHungStacks(const std::vector<RankStack>& stacks, bool has_ranks);
std::string DescribeHungJob(const std::string& stacks, bool has_ranks, bool is_stopped);
std::string DescribeLastRank(int rank, const std::string& host, int pid, Duration alone_for);

}  // namespace rankrun
