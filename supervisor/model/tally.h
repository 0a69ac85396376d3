#pragma once

// What a rank's agent tells each second of its collectives and its main thread.

#include <deque>

#include "base/json_fields.h"
#include "supervisor/model/stacks.h"

namespace rankrun {

struct GroupCount {
  std::string group;  // the same on all its members
  int64_t entered = 0;
};
RANKRUN_FIELDS(GroupCount, group, entered)

// A call of torch.distributed, as far as it is known.
struct Collective {
  std::string name;
  bool is_explicit = false;  // the main thread is inside it, so the rank has entered it
  int64_t number = 0;        // in its group
  std::optional<int64_t> elements;
  std::string dtype;
  std::optional<int> peer;

  bool is_point_to_point() const { return name == "send" || name == "recv"; }
};
RANKRUN_FIELDS(Collective, name, is_explicit, number, elements, dtype, peer)

// Where a rank stands among the collectives.
struct CollectiveState {
  std::vector<GroupCount> counts;
  Duration still_for{};   // since they changed
  Duration stayed_for{};  // at one line, with these counts
  bool waits = false;     // for its peers or, on a GPU, for that
  bool on_gpu = false;
  Collective call;
  bool is_silent = false;  // its agent cannot run, as when native code keeps the GIL
};
RANKRUN_FIELDS(CollectiveState, counts, still_for, stayed_for, waits, on_gpu, call, is_silent)

struct LineTime {
  std::string file;
  int line = 0;
  Duration time{};
};
RANKRUN_FIELDS(LineTime, file, line, time)

// Where the main thread's time went.
struct TimeSpent {
  Duration lasted{};
  Duration waited{};
  Duration loading{};
  Duration queued{};  // ready to run, and without a core
  int64_t collectives = 0;

  void Add(const TimeSpent& more) {
    lasted += more.lasted;
    waited += more.waited;
    loading += more.loading;
    queued += more.queued;
    collectives += more.collectives;
  }
  double CollectivesPerSecond() const { return ShareOf(1s) * static_cast<double>(collectives); }
  double ShareOf(Duration part) const {
    return lasted > 0s ? ToSeconds(part) / ToSeconds(lasted) : 0;
  }
};
RANKRUN_FIELDS(TimeSpent, lasted, waited, loading, queued, collectives)

// What is shown of a rank's pace.
struct RankPace {
  int rank = 0;
  TimeSpent total;  // in this attempt
  TimeSpent lately;
  double delay_share = 0;  // of the time, for which the others wait for it
  Duration delay{};        // the sum of that
};

struct Tally {
  Instant at;
  TimeSpent spent;
  std::vector<LineTime> lines;  // of the user's own, for the rest of the time
  CollectiveState state;
  Duration gap{};      // the longest time without a collective that has ended since the last tally
  bool works = false;  // it has moved about in PyTorch, as when it evaluates, saves or compiles
  std::vector<Frame> stack;  // while the counts stand still
};

// Keeps what matters of one rank's tallies.
class TallyLog {
 public:
  static constexpr Duration kSlice = 10s;
  static constexpr Duration kSilence = 2s;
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
