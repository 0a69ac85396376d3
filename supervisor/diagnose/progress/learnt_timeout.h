#pragma once

#include "supervisor/model/snapshot.h"

namespace rankrun {

// --hang-timeout auto. It outlasts the attempts.
class LearntTimeout {
 public:
  // For a job that has not shown its pace, and the most that anything but its own pauses leads to.
  static constexpr Duration kUsual = 30min;
  static constexpr Duration kShortest = 2min;
  static constexpr Duration kNever = 24h * 3650;

  void BeginAttempt() { pause_ = 0s; }
  // Call each second with the time for which this node has shown no progress.
  void Observe(Duration pause, bool has_pace);
  Duration For(const NodeSnapshot& node, Instant now) const;

 private:
  Duration pause_{};
  Duration longest_pause_{};  // that has ended
  bool has_pace_ = false;
};

}  // namespace rankrun
