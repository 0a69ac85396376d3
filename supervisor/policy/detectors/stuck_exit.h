#pragma once

#include <algorithm>
#include <utility>

#include "supervisor/policy/detectors/activity.h"

namespace rankrun {

// A rank that has raised an exception has failed, even while it cannot finish exiting. An exit
// handler that is at work is spared, and so is one that only computes, though not for ever.
struct StuckExit {
  static constexpr Duration kSayAfter = 10s;
  static constexpr int kGracesForComputing = 10;

  enum class Verdict { kWait, kSay, kEnd };

  Instant raised_at;
  Duration grace{};
  bool has_said = false;

  Verdict Judge(const ActivityTracker& activity, Instant now) {
    const Duration still_for =
        now - std::max({raised_at, activity.active_at(), activity.traffic_at()});
    if (still_for >= std::max<Duration>(grace, 3s) * (activity.is_busy() ? kGracesForComputing : 1))
      return Verdict::kEnd;
    return now - raised_at >= kSayAfter && !std::exchange(has_said, true) ? Verdict::kSay
                                                                          : Verdict::kWait;
  }
};

}  // namespace rankrun
