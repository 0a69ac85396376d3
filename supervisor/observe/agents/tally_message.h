#pragma once

// Reads the messages of agent/collectives.py and agent/stacks.py.

#include "supervisor/model/tally.h"
#include "supervisor/observe/agents/agent_messages.h"

namespace rankrun {

Tally TallyIn(const AgentMessage& message, Instant now);
std::vector<Frame> StackIn(const AgentMessage& message);

}  // namespace rankrun
