#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "host/process/process.h"

namespace rankrun {

// The processes that --leave-running takes out of a run: those that match, and all that they start.
struct LeftRunning {
  std::vector<std::string> patterns;
  uint64_t tag = 0;
  pid_t leader = 0;  // a rank's own process never matches

  bool is_on() const { return !patterns.empty(); }
  bool Matches(const std::string& name, const std::vector<std::string>& command) const;
  // Whether it or an ancestor has matched before, also in a nested run. This costs one system call.
  bool IsMarked(pid_t pid) const;
  // As an Exclusion. A match is marked with its tree, which stays known when it is orphaned.
  bool operator()(const Process& process) const;
};

}  // namespace rankrun
