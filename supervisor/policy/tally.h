#pragma once

// What a rank's agent tells each second of its collectives and its main thread.

#include <optional>
#include <string>
#include <vector>

#include "base/units.h"
#include "supervisor/policy/stacks.h"

namespace rankrun {

struct GroupCount {
  std::string group;  // the same on all its members
  int64_t entered = 0;
};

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

struct LineTime {
  std::string file;
  int line = 0;
  Duration time{};
};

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

}  // namespace rankrun
