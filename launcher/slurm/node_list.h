#pragma once

// Slurm's compressed lists. Pure.

#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace rankrun {

// "gpu[08-10,12],r[1-2]n[1-2]-ib", in the written order. At most kMostNodes names.
Result<std::vector<std::string>> ExpandNodeList(std::string_view list);
// "5,1(x2)": a count for each node.
Result<std::vector<int>> ExpandCounts(std::string_view list);

}  // namespace rankrun
