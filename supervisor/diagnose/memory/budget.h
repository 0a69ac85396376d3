#pragma once

#include "supervisor/diagnose/memory/rank_memory.h"

namespace rankrun {

// Tells when use passes each mark of one budget, once in an attempt.
class BudgetGauge {
 public:
  static constexpr double kWarningShare = 0.8;

  explicit BudgetGauge(double recycle_share = 0) : recycle_share_(recycle_share) {}

  // The lowest mark not passed yet.
  std::optional<Bytes> NextMark(Bytes budget) const;
  // The highest mark that `used` passes for the first time.
  std::optional<Crossing> Pass(Bytes used, Bytes budget);

  // Call with each estimate. An allocation made at one go climbs steeply; a leak does not.
  void Track(Bytes used, Bytes budget, Instant now);
  bool ClimbedSteeply(Instant now) const { return now - low_at_ < 1s; }

 private:
  std::optional<Bytes> Mark(Crossing crossing, Bytes budget) const;

  double recycle_share_;
  std::optional<Crossing> passed_;
  Instant low_at_;
};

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
