#pragma once

// The status of this node.

#include "supervisor/diagnose/memory/memory_diagnoser.h"
#include "supervisor/diagnose/progress/straggler.h"
#include "supervisor/history/history.h"
#include "supervisor/policy/node_policy.h"
#include "supervisor/status/job_status.h"

namespace rankrun {

// A row of figures for each of its ranks.
std::vector<Json> FiguresOf(const NodeSnapshot& node, const MemoryDiagnoser& memory,
                            const PaceWatch& paces, Instant now);
// All but its ranks and its uptime.
JobStatus StatusOf(const JobSpec& spec, const NodePolicy& policy,
                   const std::optional<SaveNews>& saves);
// What the job will do about that order, or why it cannot.
Result<std::string> AnswerTo(const Order& order, const NodePolicy& policy,
                             const std::optional<SaveNews>& saves);
MemoryRow MemoryRowOf(const std::vector<Json>& ranks, int attempt);

}  // namespace rankrun
