#pragma once

#include <optional>

#include "base/units.h"

namespace rankrun {

enum class Crossing { kWarning, kRecycle, kOver };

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

}  // namespace rankrun
