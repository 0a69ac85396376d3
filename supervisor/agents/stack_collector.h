#pragma once

#include <functional>
#include <list>
#include <map>
#include <set>
#include <vector>

#include "base/awaiter.h"
#include "base/background.h"
#include "supervisor/agents/agent_server.h"
#include "supervisor/keeper/keeper_pool.h"
#include "supervisor/sampling/stack_dumper.h"

namespace rankrun {

// Asks agents for their stacks while the loop goes on.
class StackCollector {
 public:
  struct Stack {
    std::vector<Frame> frames;
    StackProblem problem = StackProblem::kNoHook;
    pid_t pid = 0;
  };
  using Stacks = std::map<int64_t, Stack>;

  // A signal makes a Python show its stack without the GIL. But it breaks some system calls and can
  // crash the process, so only one that does not answer and is about to be ended gets it.
  enum class Fate { kMayLive, kEnding };

  StackCollector(EventLoop& loop, AgentServer& agents, const KeeperPool& keepers);

  // By the processes' numbers.
  void Collect(const std::vector<int64_t>& processes, Fate fate, std::function<void(Stacks)> then);

 private:
  using Requests = std::vector<StackRequest>;

  struct Collection {
    explicit Collection(EventLoop& loop) : answered(loop) {}

    Awaiter answered;
    std::set<int64_t> silent;
    Stacks stacks;
  };

  void Examine(const Requests& requests, const Stacks& answers, std::function<void(Stacks)> then);
  void ReadDumps(const Requests& requests, Stacks stacks, const std::function<void(Stacks)>& then);

  EventLoop& loop_;
  AgentServer& agents_;
  const KeeperPool& keepers_;
  Background background_;
  std::list<Collection> collections_;
};

}  // namespace rankrun
