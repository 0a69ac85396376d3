#pragma once

// The words for what happens to memory.

#include <string>

#include <functional>
#include "supervisor/policy/detectors/findings.h"
#include "supervisor/policy/detectors/node_guard.h"
#include "supervisor/policy/detectors/oom.h"
#include "supervisor/policy/events.h"

namespace rankrun {

Event Describe(const BudgetCrossed& crossed);
Event Describe(const LeakFound& found);
Event Describe(const Shortage& shortage);
using MemoryFinding = std::variant<BudgetCrossed, LeakFound, Shortage, RenewalDue, Event>;
// Adds to a snapshot what the agents have told, and the flags.
using Annotator = std::function<void(MemorySnapshot&)>;
Event DescribeFirstRenewal(const RenewalDue& due, bool has_workers);
Event DescribeFutileRenewal(const RenewalDue& due, Bytes growth);
std::string DescribeLoaderLeftAlone(const std::string& dataset, const std::string& why);
// `smallest` is the pool with the lowest limit.
void AddOomKill(const OomKill& kill, const PoolSample& smallest, Evidence& evidence);
Event DescribeHiddenProcess(int rank, pid_t pid);
Event DescribeDeletedState(const std::string& folder);

}  // namespace rankrun
