#pragma once

// What --unattended does about a failure, by its cause. docs/unattended.md has the table. Pure.

#include "supervisor/policy/next_step.h"

namespace rankrun {

inline constexpr Duration kLongestBlockage = 10min;
// With blocking launches, a job may take several times as long to reach its fault.
inline constexpr Duration kSoonEnoughToBlock = 20min;

struct Remedy {
  std::string futility;  // why no restart is tried, if so
  std::string change;    // what the next attempt does differently
  std::optional<Blockage> blockage;
  bool awaits_outage = false;  // of a server, which a quick restart would not outlast
};

// After any attempt. Progress refills the allowance of restarts. Returns whether there was any.
bool NoteProgress(const AttemptSummary& summary, Counters& counters);
Remedy RemedyFor(const Rules& rules, const Cause& cause, const AttemptSummary& summary,
                 Lessons& lessons);
// Of the GPU that is waited for. Nothing without a driver.
std::optional<Bytes> HeldByOthers(const Blockage& blockage, const DriverSample& sample);
// By that, or by the room on the disk, at first and now.
bool HasCleared(const Blockage& blockage, Bytes first, Bytes now);
// What two failures share if the second only repeats the first. Empty for one that may pass.
std::string LastingErrorOf(const Cause& cause);

}  // namespace rankrun
