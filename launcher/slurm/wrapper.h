#pragma once

#include <string>
#include <vector>

namespace rankrun {

// `rankrun slurm`.
int RunSlurmWrapper(const std::vector<std::string>& arguments);

}  // namespace rankrun
