#pragma once

#include <string>
#include <vector>

#include "base/result.h"
#include "host/environment.h"

namespace rankrun {

// What `rankrun slurm` is to run.
struct SrunLine {
  std::vector<std::string> argv;
  std::vector<std::string> unset;  // variables of the job that srun would take for flags
  bool is_elastic = false;
  bool dry_run = false;
  bool help = false;
};

// From the words after `slurm`. The launcher's flags are checked here, before anything is queued.
Result<SrunLine> MakeSrunLine(const std::vector<std::string>& arguments,
                              const Environment& environment, const std::string& own_path);
std::string FormatForShell(const SrunLine& line);

}  // namespace rankrun
