#pragma once

// Gets ranks' stacks through in_rank/python/sitecustomize.py. That writes "PID FD" to the rank's
// stack file, and has faulthandler add the stack there on SIGURG, which does nothing to a process
// that has no handler for it.

#include <string>
#include <vector>

#include "supervisor/keeper/keeper_handle.h"
#include "supervisor/policy/stacks.h"

namespace rankrun {

struct StackRequest {
  int local_rank = 0;
  std::string path;
  KeeperHandle keeper;
  std::vector<Process> tree;

  // The answer.
  pid_t pid = 0;
  std::vector<Frame> frames;
  StackProblem problem = StackProblem::kDiskIsStuck;
  Bytes written = 0;  // by the rank, for this
};

inline constexpr Duration kTimeToDumpStacks = 2s;
// It may wait for a disk for ever.
std::vector<StackRequest> DumpStacks(std::vector<StackRequest> requests);

// Reads the innermost frame's line from its file.
void AddSource(std::vector<Frame>& frames);

}  // namespace rankrun
