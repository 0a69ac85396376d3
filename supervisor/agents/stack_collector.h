#pragma once

#include <functional>
#include <map>
#include <vector>

#include "base/background.h"
#include "supervisor/agents/agent_server.h"
#include "supervisor/keeper/keeper_pool.h"
#include "supervisor/sampling/stack_dumper.h"

namespace rankrun {

// Gets Python processes' stacks while the loop goes on.
class StackCollector {
 public:
  struct Stack {
    std::vector<Frame> frames;
    StackProblem problem = StackProblem::kNoHook;
    Bytes written = 0;  // by the process, for this
    pid_t pid = 0;
  };
  using Stacks = std::map<int64_t, Stack>;

  StackCollector(EventLoop& loop, AgentServer& agents, const KeeperPool& keepers)
      : agents_(agents), keepers_(keepers), background_(loop) {}

  // By the processes' numbers. One collection at a time.
  void Collect(const std::vector<int64_t>& processes, std::function<void(Stacks)> then);

 private:
  void Parse(const std::vector<StackRequest>& requests, const std::function<void(Stacks)>& then);

  AgentServer& agents_;
  const KeeperPool& keepers_;
  Background background_;
};

}  // namespace rankrun
