#pragma once

#include <optional>
#include <string>
#include <vector>

namespace rankrun {

enum class KernelGapConcern { kBudgets, kNotices, kHangs, kAllJobs, kRareCases };

// The protections that this kernel weakens, in words: those of one concern, or all.
std::vector<std::string> KernelGaps(std::optional<KernelGapConcern> concern = std::nullopt);

}  // namespace rankrun
