#pragma once

// How nodes tell each other where their ranks are.

#include "supervisor/policy/detectors/hang_sample.h"
#include "supervisor/policy/detectors/straggler.h"
#include "supervisor/status/job_status.h"

namespace rankrun {

constexpr auto CodesOf(HangSample::Fate /*unused*/) {
  using enum HangSample::Fate;
  return std::to_array<std::pair<HangSample::Fate, int>>(
      {{kRunning, 0}, {kFinished, 1}, {kTimedOut, 2}, {kFailed, 3}});
}

RANKRUN_FIELDS(GroupCount, group, entered)
RANKRUN_FIELDS(Collective, name, is_explicit, number, elements, dtype, peer)
RANKRUN_FIELDS(CollectiveState, counts, still_for, stayed_for, waits, on_gpu, call, is_silent)
RANKRUN_FIELDS(HangSample, stack, local_rank, still_for, busy, frozen, keeps_gil, active_links,
               since_heartbeat, is_inner, collectives, works, fate)
RANKRUN_FIELDS(TimeSpent, lasted, waited, loading, queued, collectives)
RANKRUN_FIELDS(LineTime, file, line, time)
RANKRUN_FIELDS(PaceSample, rank, local_rank, host, pid, slices, lines, throttle_reasons)
RANKRUN_FIELDS(Delay, rank, share)

}  // namespace rankrun
