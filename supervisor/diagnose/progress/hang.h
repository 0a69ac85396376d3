#pragma once

#include "supervisor/diagnose/progress/learnt_timeout.h"
#include "supervisor/diagnose/progress/verdict.h"
#include "supervisor/model/job_spec.h"
#include "supervisor/model/step.h"

namespace rankrun {

// Surveys the job when this node's ranks wait or have gone quiet. It tells of a long wait, and ends
// an attempt that --hang-timeout or PyTorch's own timeout has given up.
class HangWatch {
 public:
  explicit HangWatch(const JobSpec& spec, const LearntTimeout& learnt = {})
      : timeout_(spec.hang_timeout),
        period_((spec.learns_hang_timeout ? LearntTimeout::kShortest / 3 : timeout_) / 8),
        learns_(spec.learns_hang_timeout),
        learnt_(learnt),
        needs_heartbeat_(spec.hang_needs_heartbeat),
        least_wait_(spec.stall_warning) {
    learnt_.BeginAttempt();
  }

  void Next(const NodeSnapshot& node, Instant now, Step& step);
  // If a failure may be a timeout, all nodes are asked before it is taken as the cause.
  void NoteFailure(const news::RankFailed& failure, const NodeSnapshot& node, Instant now);
  bool AwaitsVerdict(const NodeSnapshot& node, Instant now) const {
    return node.attempt.trains() && now < verdict_due_at_;
  }

  const LearntTimeout& learnt() const { return learnt_; }

 private:
  void PassOnBulletin(const NodeSnapshot& node, Instant now, Step& step);
  void WarnOfPause(const NodeSnapshot& node, Instant now, Step& step);
  void Look(const NodeSnapshot& node, Instant now, Step& step);
  void PutOff(Survey::Topic topic, const NodeSnapshot& node, Instant from);
  void Judge(const Survey& survey, const NodeSnapshot& node, Instant now, Step& step);
  std::optional<HangTimeout> HasHung(const Survey& pulse, const HangVerdict& verdict, Instant now);
  bool HasTimedOut(const Survey& survey, Instant now);
  void Conclude(const Survey& survey, Instant now, Step& step);
  void OnStopRequested(const NodeSnapshot& node, Instant now, Step& step) const;
  Duration Unexcused(Duration time, Instant now) const { return std::min(time, now - excused_at_); }

  Duration timeout_;
  Duration period_;  // between two readings of heartbeats, or two pulses
  bool learns_;
  LearntTimeout learnt_;
  bool needs_heartbeat_;
  Duration least_wait_;
  Instant looked_at_;
  Instant excused_at_;  // by a pause or a debugger
  std::map<Survey::Topic, Instant> may_ask_at_;
  Instant heartbeats_at_;
  PauseAndTimeout long_pause_;  // the last that has outlasted PyTorch's timeout
  Instant resumed_at_;
  bool is_asking_ = false;
  bool has_named_lock_ = false;
  bool reads_heartbeats_ = false;
  bool seemed_hung_ = false;
  std::optional<Instant> first_dump_at_;
  std::optional<Cause> notice_;       // of the standstill that goes on
  std::optional<Duration> own_wait_;  // if this node gave that notice
  Instant stalled_at_;
  // The end of the attempt, whose last stacks are being taken.
  std::optional<HangTimeout> hang_;
  int exit_code_ = 0;
  Instant conclude_at_ = Instant::max();
  std::optional<Instant> verdict_due_at_;
};

}  // namespace rankrun
