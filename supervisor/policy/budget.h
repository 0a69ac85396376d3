#pragma once

#include <map>
#include <optional>

#include "base/units.h"

namespace rankrun {

// A size, or a share of something that is known only later.
struct Amount {
  Bytes bytes = 0;
  double share = 0;

  explicit operator bool() const { return bytes > 0 || share > 0; }
  Bytes Of(Bytes whole) const {
    return share > 0 ? static_cast<Bytes>(share * static_cast<double>(whole)) : bytes;
  }
};

// What a rank's tree holds, in parts that do not overlap.
struct Usage {
  Bytes own = 0;      // the heap of the rank's largest ancestor process; for VRAM, all of it
  Bytes helpers = 0;  // other processes' heaps
  Bytes copied = 0;   // pages that helpers inherited by fork and have since written to
  Bytes shared = 0;
  int helper_count = 0;

  Bytes total() const { return own + helpers + copied + shared; }
};

// What GPUs without memory of their own have taken of the machine's. No process's figures show it.
struct UnifiedGpuUse {
  std::map<int, Bytes> by_rank;
  Bytes by_all = 0;  // strangers included
};

enum class Crossing { kWarning, kRecycle, kOver };

// Tells when use passes each mark of one budget, once in an attempt. Pure.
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
