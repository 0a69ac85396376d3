#pragma once

#include "supervisor/model/step.h"

namespace rankrun {

// Finds what costs all ranks over a third of their time, which no comparison of them would show.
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
