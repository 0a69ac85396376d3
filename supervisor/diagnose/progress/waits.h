#pragma once

// Follows each rank's unfinished calls through the groups, to the ranks that they lack.

#include "supervisor/model/progress.h"

namespace rankrun {

// A rank in one of its calls, or elsewhere if that has no group.
struct Wait {
  const HangSample* rank = nullptr;
  Collective call;
  bool is_oldest = true;
};

struct Waits {
  Standstill::Reason reason = Standstill::Reason::kNoneWaits;
  bool is_proven = false;
  std::vector<Wait> at_root;  // in the calls that hold up the rest
  std::vector<const HangSample*> culprits;
  std::map<const HangSample*, std::vector<Collective>> calls;  // of each rank that waits
  std::set<const HangSample*> awaited;
};

Waits FollowWaits(const std::vector<HangSample>& samples);

}  // namespace rankrun
