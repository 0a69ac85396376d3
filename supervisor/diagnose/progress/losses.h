#pragma once

#include "supervisor/model/step.h"

namespace rankrun {

// Finds what costs the job over a third of its time, even if no rank is slower than the others.
// It outlasts the attempts, so that each reason is told once.
class LossWatch {
 public:
  void Next(const NodeSnapshot& node, Instant now, Step& step);

 private:
  Instant looked_at_;
  std::deque<double> cores_used_;  // at each look, newest first
  std::set<TimeLost::Reason> told_;
};

}  // namespace rankrun
