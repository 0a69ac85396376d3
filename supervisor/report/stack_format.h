#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "supervisor/model/stacks.h"

namespace rankrun {

enum class Libraries { kFolded, kInFull };

// As a traceback does, with the innermost call last.
std::string FormatFrames(const std::vector<Frame>& frames, std::string_view indent,
                         Libraries libraries = Libraries::kFolded);
std::string FormatLoaders(const RankStack& stack, std::string_view indent,
                          Libraries libraries = Libraries::kFolded);
std::string FormatStack(const RankStack& stack, Libraries libraries = Libraries::kFolded);
// Ranks with the same stack together, and the smallest group last, where it is seen.
std::string FormatStackGroups(const std::vector<RankStack>& stacks,
                              Libraries libraries = Libraries::kFolded);

// A command that has started no ranks needs no heading.
std::string FormatHungStacks(const std::vector<RankStack>& stacks, bool is_command);
// Completes "no stack: ".
std::string Describe(StackProblem problem);
std::string WhyNoStack(const PythonStack& loader);

}  // namespace rankrun
