#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "supervisor/policy/stacks.h"

namespace rankrun {

// As a traceback does, with the innermost call last.
std::string FormatFrames(const std::vector<Frame>& frames, std::string_view indent);
std::string FormatStack(const RankStack& stack);
// Ranks with the same stack together, and the smallest group last, where it is seen.
std::string FormatStackGroups(const std::vector<RankStack>& stacks);

// Completes "no stack: ".
std::string Describe(StackProblem problem);

}  // namespace rankrun
