#pragma once

#include <sys/types.h>

#include <vector>

#include "base/units.h"

namespace rankrun {

// A line that a process of the job has written to stderr. A \r ends one too.
struct StderrLine {
  pid_t pid = 0;
  Instant at;
  std::string text;
};

using StderrLines = std::vector<StderrLine>;

}  // namespace rankrun
