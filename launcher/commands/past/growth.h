#pragma once

#include <optional>

#include "launcher/commands/past/recorded_run.h"

namespace rankrun {

// A part of memory that kept growing in some ranks, with the most that it did in one attempt.
struct Growth {
  size_t ranks = 0;
  int rank = 0;
  Bytes bytes = 0;
  double seconds = 0;
};

std::optional<Growth> FindGrowth(const RecordedRun& run, Bytes MemoryPoint::*part);

}  // namespace rankrun
