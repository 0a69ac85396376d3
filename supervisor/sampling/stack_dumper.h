#pragma once

// Has agents write their stacks to their sockets. faulthandler does that on SIGURG, which does
// nothing to a process that has no handler for it.

#include <string>
#include <vector>

#include "supervisor/agents/agent_server.h"
#include "supervisor/keeper/keeper_handle.h"
#include "supervisor/policy/stacks.h"

namespace rankrun {

struct StackRequest {
  int64_t process = 0;
  AgentServer::Contact contact;
  KeeperHandle keeper;
  StackProblem problem = StackProblem::kNoAnswer;
};

inline constexpr Duration kTimeToDumpStacks = 2s;
// Returns once they have written them. It waits for /proc.
std::vector<StackRequest> PromptForStacks(std::vector<StackRequest> requests);

// Reads the lines of the user's frames, and of the innermost. It may wait for a disk for ever.
void AddSource(std::vector<Frame>& frames, pid_t pid);

}  // namespace rankrun
