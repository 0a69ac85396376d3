#pragma once

#include "supervisor/diagnose/progress/stall.h"
#include "supervisor/model/step.h"

namespace rankrun {

// Sums a stall up, as a cause.
Cause CauseOf(const Stall& stall, Standstill::End end);
// Makes it that rank's, with its stack.
void PutBlameOn(const HangSample& rank, Cause& cause);

// Finds who waits for whom: when ranks have waited for long, when PyTorch's timeout ends their
// wait, and when the job is stopped meanwhile. It ends no job that would have gone on.
class StandstillWatch {
 public:
  explicit StandstillWatch(Duration least_wait) : least_wait_(least_wait) {}

  void Next(const NodeSnapshot& node, Instant now, Step& step);
  // If a failure may be a timeout, all nodes are asked before it is taken as the cause.
  void NoteFailure(const news::RankFailed& failure, const NodeSnapshot& node, Instant now);
  bool AwaitsVerdict(const NodeSnapshot& node, Instant now) const {
    return node.attempt.trains() && now < verdict_due_at_;
  }

 private:
  void FollowWaits(const NodeSnapshot& node, Instant now, Step& step);
  void Judge(const Survey& survey, const NodeSnapshot& node, Instant now, Step& step);
  void OnStopRequested(const NodeSnapshot& node, Instant now, Step& step) const;

  Duration least_wait_;
  std::optional<Cause> notice_;       // of the standstill that goes on
  std::optional<Duration> own_wait_;  // if this node gave that notice
  Instant stalled_at_;
  bool is_asking_ = false;
  Instant ask_at_;
  Instant asked_by_other_at_;
  Instant ask_for_verdict_at_ = Instant::max();
  std::optional<Instant> verdict_due_at_;
  int exit_code_ = 0;
};

}  // namespace rankrun
