#pragma once

#include "supervisor/policy/next_step.h"
#include "supervisor/policy/roster.h"

namespace rankrun {

// What follows a round that all its nodes have ended, by the plan's findings. It updates the plan's
// counters, and may exclude nodes from the roster. Pure.
NextStep JudgeRound(const Rules& rules, const Quorum& quorum, AttemptSummary summary, Plan& plan,
                    Roster& roster);

}  // namespace rankrun
