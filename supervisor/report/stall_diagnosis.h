#pragma once

#include "supervisor/policy/cause.h"
#include "supervisor/policy/detectors/stall.h"

namespace rankrun {

// What has ended the ranks' wait.
enum class StallEnd { kNone, kTimeout, kAbort, kRankrun };

Cause Describe(const Stall& stall, StallEnd end);
// Completes "it is", for a rank that waits for no peer.
std::string WhereItIs(const HangSample& sample);
// Makes it that rank's, with its stack.
Cause OfHungRank(Cause cause, const HangSample& rank);

}  // namespace rankrun
