#pragma once

#include "supervisor/diagnose/progress/exits.h"
#include "supervisor/diagnose/progress/group.h"
#include "supervisor/diagnose/progress/hang.h"
#include "supervisor/diagnose/progress/helper_work.h"

#include "supervisor/diagnose/progress/straggler.h"

namespace rankrun {

// Makes findings of how the ranks get on, from the forming of their group to their exit. Each
// attempt has a new one.
class ProgressDiagnoser {
 public:
  explicit ProgressDiagnoser(const JobSpec& spec, const LearntTimeout& learnt = {})
      : groups_(spec.arrival_warning),
        hangs_(spec, learnt),

        stuck_exits_(spec.rules.shutdown_timeout),
        last_rank_(spec.hang_timeout),
        helpers_(spec.rules.linger) {}

  void Next(const NodeSnapshot& node, Instant now, Step& step);

  const HangWatch& hangs() const { return hangs_; }
  const PaceWatch& paces() const { return paces_; }

 private:
  GroupWatch groups_;
  HangWatch hangs_;

  PaceWatch paces_;
  StuckExitWatch stuck_exits_;
  LastRankWatch last_rank_;
  HelperWatch helpers_;
  std::optional<event::Trouble> stuck_exit_;  // which may be that of a rank that has timed out
};

}  // namespace rankrun
