#pragma once

#include "supervisor/policy/next_step.h"
#include "supervisor/policy/roster.h"

namespace rankrun {

// A hang can be the code's, so one proves nothing of its node.
inline constexpr int kStrikesToExclude = 2;

// Under --unattended, after a round that has failed: takes out of the job each node that the
// evidence is against, and notes in the summary what follows from that. Pure.
void ExcludeUnfitNodes(const Rules& rules, const Quorum& quorum, bool has_progressed, Plan& plan,
                       Roster& roster, AttemptSummary& summary);

}  // namespace rankrun
