#pragma once

// How fast a rank takes its optimizer's steps, and where its time goes meanwhile.

#include "supervisor/model/tally.h"

namespace rankrun {

struct Pace {
  int64_t steps = 0;
  // From one step to a later one, so that the rate does not depend on when it is read.
  int64_t timed_steps = 0;
  Duration stepping{};
  TimeSpent spent;

  std::optional<double> steps_per_second() const;
  std::optional<double> loader_share() const;
  // Ranks take their steps together, so all wait for the latest loader.
  void AddRank(const Pace& other);
  void AddAttempt(const Pace& later);
};

// If a job does not, it is for others' threads that its own have to wait.
inline bool FillsItsCores(double used, double cores) { return cores > 0 && used >= 0.8 * cores; }

class PaceLog {
 public:
  static constexpr Duration kLately = 30s;

  void Add(const Tally& tally);
  // A pause is no time of the job's.
  void NoteResumed() { was_paused_ = true; }

  bool is_empty() const { return recent_.empty(); }
  bool on_gpu() const { return on_gpu_; }
  const TimeSpent& total() const { return latest_.spent; }
  Pace Lately() const;
  // From its first step to its last, or all of its time if it has not taken two.
  Pace Overall() const;

 private:
  // Running totals, as of one tally, without those that held a pause.
  struct Mark {
    TimeSpent spent;
    int64_t steps = 0;
    Duration stepped_at{};
  };

  Pace Between(const Mark& from, const Mark& to) const;

  int64_t steps_ = 0;
  Mark latest_;
  Mark first_;               // with a step
  std::deque<Mark> recent_;  // oldest first; once there are steps, those with a new one
  bool was_paused_ = false;
  bool on_gpu_ = false;
};

}  // namespace rankrun
