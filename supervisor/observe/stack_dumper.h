#pragma once

// What can be learnt of a Python's stack from outside: why it does not answer, and, by SIGURG, a
// dump that faulthandler writes to the agent's socket.

#include <string>
#include <vector>

#include "supervisor/keeper/keeper_handle.h"
#include "supervisor/model/stacks.h"
#include "supervisor/observe/agents/agent_server.h"

namespace rankrun {

struct StackRequest {
  int64_t process = 0;
  AgentServer::Contact contact;
  KeeperHandle keeper;
  bool has_answered = false;
  bool is_signalled = false;
  StackProblem problem = StackProblem::kNoAnswer;
  std::vector<Frame> frames;
};

inline constexpr Duration kTimeToDumpStacks = 1s;
// Sets their problems, and returns once those that are signalled have written their stacks. It
// waits for /proc.
std::vector<StackRequest> FindStackProblems(std::vector<StackRequest> requests);

// Reads the lines of the user's frames, and of the innermost. It may wait for a disk for ever.
void AddSource(std::vector<Frame>& frames, pid_t pid);

}  // namespace rankrun
