#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "base/awaiter.h"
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

  // A signal breaks some system calls, and its dump can crash a Python that is just entering a
  // function. But answering a question is work, which a job that may hang must not be given.
  enum class Method { kSignal, kQuestionFirst };

  StackCollector(EventLoop& loop, AgentServer& agents, const KeeperPool& keepers);

  // By the processes' numbers. One collection at a time.
  void Collect(const std::vector<int64_t>& processes, Method method,
               std::function<void(Stacks)> then);

 private:
  void Signal(const std::vector<int64_t>& processes, std::function<void(Stacks)> then);
  void Parse(const std::vector<StackRequest>& requests, const std::function<void(Stacks)>& then);

  AgentServer& agents_;
  const KeeperPool& keepers_;
  Background background_;
  Awaiter answered_;
  std::set<int64_t> asked_;  // and yet to answer
  Stacks answers_;
};

}  // namespace rankrun
