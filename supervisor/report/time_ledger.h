#pragma once

#include "base/units.h"

namespace rankrun {

// Where a run's time has gone, as one node has seen it.
struct TimeUse {
  Duration training{};
  Duration starting{};  // and stopping
  Duration hung{};
  std::optional<Duration> redone;  // which only --checkpoint-dir shows
  Duration waiting{};              // for a disk, a GPU or nodes
  bool has_steps = true;           // or else all of each attempt counts as training
};

class TimeLedger {
 public:
  struct Attempt {
    Instant started_at;
    std::optional<Instant> steps_began_at;
    Instant ended_at;  // as far as training goes
    Duration hung{};
    std::optional<Instant> saved_at;  // the job's last save
    bool is_redone = false;           // from that save on
  };

  TimeLedger(Instant now, bool sees_saves) : began_at_(now), sees_saves_(sees_saves) {}

  void Add(const Attempt& attempt);
  void AddWait(Duration time) { waiting_ += time; }
  TimeUse Until(Instant now) const;

 private:
  struct Sums {
    Duration kept{};
    Duration redone{};
  };

  Instant began_at_;
  bool sees_saves_;
  bool has_steps_ = false;
  Sums by_steps_;
  Sums by_attempts_;  // for a program that takes no steps of PyTorch's
  Duration hung_{};
  Duration waiting_{};
};

// "2 h 5 min training, 41 s starting and stopping, 2 min hung".
std::string Describe(const TimeUse& use);

}  // namespace rankrun
