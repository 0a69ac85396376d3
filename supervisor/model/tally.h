#pragma once

// What a rank's agent tells each second of its collectives and its main thread.

#include <deque>

#include "base/json_fields.h"
#include "supervisor/model/stacks.h"

namespace rankrun {

inline bool IsOfNccl(std::string_view group) { return group.starts_with("nccl:"); }

struct GroupCount {
  std::string group;  // "backend:name:...", the same on all its members
  int size = 0;
  int place = 0;  // the rank's, in it
  int64_t entered = 0;
  Duration timeout{};
  bool is_recorded = false;  // by a flight recorder that can be read
  std::vector<int> ranks;    // only of a small group

  bool on_gpu() const { return IsOfNccl(group); }
};
RANKRUN_FIELDS(GroupCount, group, size, place, entered, timeout, is_recorded, ranks)

// An unfinished call of torch.distributed, as far as it is known.
struct Collective {
  std::string name;
  std::string group;
  std::string label;        // of the group, unless it is the default one
  int64_t number = 0;       // in its group
  std::optional<int> peer;  // of a transfer; its place in the group, until the waits are followed
  std::optional<int64_t> elements;  // if all ranks must pass as many
  std::string dtype;
  bool is_recorded = false;  // rather than seen on the stack or in the counts
  bool has_started = false;  // on the GPU, which shows only with timing
  bool is_of_backward = false;
  std::vector<Frame> origin;
  int64_t record = 0;
};
RANKRUN_FIELDS(Collective, name, group, label, number, peer, elements, dtype, is_recorded,
               has_started, is_of_backward, origin)

// Where a rank stands among the collectives.
struct CollectiveState {
  std::vector<GroupCount> counts;
  std::vector<Collective> calls;  // oldest first
  Duration still_for{};           // since any was entered or finished
  Duration blocked_for{};         // since its main thread ran any Python
  Duration gpu_busy_for{};
  bool is_timed = false;
  bool has_last_counts = false;
  bool is_silent = false;  // its agent cannot run, as when native code keeps the GIL

  bool is_blocked() const { return std::min(blocked_for, still_for) >= 1s; }
  Duration waited_for_gpu() const { return std::min(blocked_for, gpu_busy_for); }
  bool waits_for_gpu() const { return waited_for_gpu() >= 2s; }
  const GroupCount* CountOf(const std::string& group) const;
  int64_t Entered(const std::string& group) const {
    return CountOf(group) != nullptr ? CountOf(group)->entered : 0;
  }
  // Whether it has waited until the timeout of an NCCL group, less `slack`.
  bool IsOverdue(Duration slack) const;
};
RANKRUN_FIELDS(CollectiveState, counts, calls, still_for, blocked_for, gpu_busy_for, is_timed,
               has_last_counts, is_silent)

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
  std::vector<GroupCount> counts;
  Duration still_for{};  // since they changed
  Duration blocked_for{};
  Duration gap{};  // the longest time without a collective that has ended since the last tally
  // While the counts stand still.
  std::vector<Frame> stack;
  std::optional<Collective> call;  // that the main thread is in
  std::vector<std::string> dumps;  // only in the first
  bool is_last = false;            // its groups are being destroyed, or it exits
  int64_t steps = 0;               // of its optimizer, so far
  Duration step_age{};
  bool on_gpu = false;
};

// It comes each second, even while the GIL is kept.
struct RecorderStatus {
  Instant at;
  int64_t moves = 0;
  bool has_unfinished = false;
  bool is_timed = false;
  Duration gpu_busy_for{};
};

struct PastWait {
  Instant at;
  CollectiveState state;
  std::vector<Frame> stack;
};

// Keeps what matters of one rank's tallies.
class TallyLog {
 public:
  static constexpr Duration kSlice = 10s;
  static constexpr Duration kSilence = 2s;
  static constexpr int kMostSlices = 6;

  void Add(Tally tally);
  void Add(const RecorderStatus& status);
  void NoteUnfinished(std::vector<Collective> calls, Instant now);
  void NoteOrigin(int64_t record, const std::vector<Frame>& frames);
  // For how long the GPU has been in collectives.
  void NoteTiming(const TimeSpent& timing);
  // A pause is no gap, and no rank's slowness.
  void NoteResumed();

  const Tally& latest() const { return latest_; }
  // The wait that an exception may have ended.
  const std::optional<PastWait>& last_wait() const { return last_wait_; }
  Duration longest_gap() const { return longest_gap_; }
  // When it last entered or finished a collective.
  Instant moved_at() const { return std::max(latest_.at - latest_.still_for, moved_at_); }
  Instant told_at() const { return std::max(latest_.at, status_.at); }
  CollectiveState StateAt(Instant now) const;
  // The files of which PyTorch may write one before it aborts.
  const std::vector<std::string>& dumps() const { return dumps_; }
  // The shares of the last few timings, newest first. A pause ends the row.
  const std::vector<double>& timings() const { return timings_; }
  const TimeSpent& total() const { return total_; }
  // Of about the last ten seconds.
  TimeSpent Lately() const;
  // The whole ones, newest first. In a pause of several steps' length, all but loading counts as
  // waiting, so that a rank which saves or evaluates alone is not taken for slow.
  std::vector<TimeSpent> Slices() const;
  // Those that took the most of the last half minute, as the time that they take in a second.
  std::vector<LineTime> BusiestLines() const;

 private:
  Duration LongestStep() const;
  void RememberWait(Instant now);

  Tally latest_;
  RecorderStatus status_;
  Instant moved_at_;
  std::optional<std::vector<Collective>> unfinished_;  // if read since then
  std::vector<double> timings_;
  std::vector<std::string> dumps_;
  std::optional<PastWait> last_wait_;
  std::deque<Tally> recent_;  // newest first, without their stacks
  TimeSpent total_;
  Duration longest_gap_{};

  bool was_paused_ = false;
};

}  // namespace rankrun
