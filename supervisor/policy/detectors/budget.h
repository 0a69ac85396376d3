#pragma once

#include <map>
#include <optional>

#include "supervisor/policy/detectors/rank_memory.h"

namespace rankrun {

// Holds ranks to their RAM budgets. Counters only raise a suspicion: a rank is killed on an exact
// reading of its frozen tree, which cannot overshoot meanwhile either.
class BudgetDetector {
 public:
  enum class Request { kNone, kReading, kFrozenReading };
  struct Decision {
    Request request = Request::kNone;  // its result goes to OnReading
    std::optional<BudgetCrossed> crossed;
  };

  BudgetDetector(int ranks, double recycle_share, bool enforces)
      : ranks_(ranks), recycle_share_(recycle_share), enforces_(enforces) {}

  // Both look at what was last added to `rank`.
  Decision OnSample(RankMemory& rank);
  Decision OnReading(RankMemory& rank, const MemoryReading& reading);
  // How soon the rank could pass its next mark, or use up the room in its cgroup.
  Duration NextInterval(const RankMemory& rank, std::optional<Bytes> room_in_cgroup);

 private:
  struct Progress {
    BudgetGauge gauge;
    Bytes last_total = 0;
  };

  Progress& ProgressOf(const RankMemory& rank);
  std::optional<Bytes> NextMark(const RankMemory& rank);
  Decision Judge(RankMemory& rank, bool was_frozen);

  int ranks_;
  double recycle_share_;
  bool enforces_;
  std::map<int, Progress> progress_;
  Instant measure_segments_at_;
  int frozen_readings_ = 0;
};

}  // namespace rankrun
