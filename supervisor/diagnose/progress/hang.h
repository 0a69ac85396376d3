#pragma once

// Tells a hung job from a slow one. docs/hangs.md gives the rule and its limits.

#include "supervisor/diagnose/progress/stall.h"
#include "supervisor/model/job_spec.h"
#include "supervisor/model/step.h"

namespace rankrun {

struct Hang {
  Suspect suspect;
  HangTimeout timeout;
  std::optional<Stall> stall;  // if ranks wait in collectives; it then overrules the suspect
};

// How long this node's ranks must have stood still before it asks the others. One node's asking is
// enough, so the later ones give the first time to do it.
Duration StillnessToAsk(Duration timeout, int node_rank, int nodes, Duration since_other_asked);

class HangDetector {
 public:
  explicit HangDetector(Duration timeout) : timeout_(timeout) {}

  // Takes the samples of all running ranks of the job, every eighth of the timeout or so.
  std::optional<Hang> Observe(const std::vector<HangSample>& samples, Instant now);
  // For a job that has been found hung.
  Hang Explain(const std::vector<HangSample>& samples) const;
  void Reset() { stuck_since_.reset(); }

 private:
  std::optional<Hang> JudgeHeartbeats(const std::vector<HangSample>& samples) const;
  bool HasMoved(const std::vector<HangSample>& samples) const;

  Duration timeout_;
  std::optional<Instant> stuck_since_;
  std::map<int, HangSample> previous_;
};

// Surveys the whole job when this node's ranks have gone quiet, and ends an attempt that has hung.
class HangWatch {
 public:
  explicit HangWatch(const JobSpec& spec)
      : timeout_(spec.hang_timeout), needs_heartbeat_(spec.hang_needs_heartbeat) {}

  void Next(const NodeSnapshot& node, Instant now, Step& step);

 private:
  bool HasReasonToAsk(const NodeSnapshot& node, Instant now) const;
  void Judge(const Survey& pulse, Instant now, Step& step);

  Duration timeout_;
  bool needs_heartbeat_;
  HangDetector detector_{timeout_};
  Instant checked_at_;
  Instant asked_by_other_at_;
  bool is_waiting_ = false;  // for heartbeats or for an answer
  bool was_paused_ = false;  // since it asked
  Survey hung_;              // while the last stacks are taken
};

}  // namespace rankrun
