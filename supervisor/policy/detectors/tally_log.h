#pragma once

#include <deque>

#include "supervisor/policy/tally.h"

namespace rankrun {

// Keeps what matters of one rank's tallies. Pure.
class TallyLog {
 public:
  static constexpr Duration kSlice = 10s;
  static constexpr int kMostSlices = 6;

  void Add(Tally tally);
  // A pause is no gap, and no rank's slowness.
  void NoteResumed();

  const Tally& latest() const { return latest_; }
  // The wait that an exception may have ended.
  const std::optional<Tally>& last_wait() const { return last_wait_; }
  Duration longest_gap() const { return longest_gap_; }
  // When it last entered a collective.
  Instant counted_at() const { return latest_.at - latest_.state.still_for; }
  Instant worked_at() const { return worked_at_; }
  const TimeSpent& total() const { return total_; }
  // Of about the last ten seconds.
  TimeSpent Lately() const;
  // The whole ones, newest first. In a pause of several steps' length, all but loading counts as
  // waiting, so that a rank which saves or evaluates alone is not taken for slow.
  std::vector<TimeSpent> Slices() const;
  // Those that took the most of the last half minute, as the time that they take in a second.
  std::vector<LineTime> BusiestLines() const;

 private:
  Duration UsualGap() const;

  Tally latest_;
  std::optional<Tally> last_wait_;
  std::deque<Tally> recent_;  // newest first, without their stacks
  TimeSpent total_;
  Duration longest_gap_{};
  Instant worked_at_;
  bool was_paused_ = false;
};

}  // namespace rankrun
