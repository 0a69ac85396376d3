#pragma once

// Reads the messages of agent/collectives.py and agent/stacks.py.

#include "supervisor/agents/agent_messages.h"
#include "supervisor/policy/tally.h"

namespace rankrun {

Tally TallyIn(const AgentMessage& message, Instant now);
std::vector<Frame> StackIn(const AgentMessage& message);

}  // namespace rankrun
