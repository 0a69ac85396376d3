#pragma once

#include <optional>
#include <string>

#include "supervisor/policy/cause.h"

namespace rankrun {

// Follows the failures of a job's attempts, so that one which repeats is told in full only once,
// and the first is not lost behind later ones.
class Repeats {
 public:
  // For an attempt that is followed by another.
  Cause ForRestart(Cause cause, int attempt);
  Cause ForVerdict(Cause cause, bool has_ranks) const;
  std::optional<Detail> DescribeFirst(bool has_ranks) const;
  const std::optional<Cause>& first() const { return first_; }

 private:
  std::optional<Cause> first_;
  int first_attempt_ = 0;
  std::string latest_;
  int latest_since_ = 0;
  int times_ = 0;
};

}  // namespace rankrun
