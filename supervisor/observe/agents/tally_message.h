#pragma once

// Reads the messages of agent/tallies.py, agent/stacks.py and in_rank/flight_recorder/.

#include "supervisor/model/tally.h"
#include "supervisor/observe/agents/agent_messages.h"

namespace rankrun {

// Returns whether it is a message for the log.
bool Apply(const AgentMessage& message, Instant now, TallyLog& log);
Tally TallyIn(const AgentMessage& message, Instant now);
std::vector<Frame> StackIn(const AgentMessage& message, size_t most = 100);

}  // namespace rankrun
