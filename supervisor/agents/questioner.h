#pragma once

#include <string>
#include <vector>

#include "base/background.h"
#include "supervisor/agents/agent_server.h"
#include "supervisor/keeper/keeper_pool.h"

namespace rankrun {

// Puts a question to agents, and signals those that would not read it otherwise.
class Questioner {
 public:
  Questioner(EventLoop& loop, AgentServer& agents, const KeeperPool& keepers)
      : agents_(agents), keepers_(keepers), background_(loop) {}

  void Ask(const std::vector<int64_t>& processes, const std::string& question);

 private:
  AgentServer& agents_;
  const KeeperPool& keepers_;
  Background background_;
};

}  // namespace rankrun
