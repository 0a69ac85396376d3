#pragma once

#include "supervisor/diagnose/memory/memory_diagnoser.h"
#include "supervisor/diagnose/progress/losses.h"
#include "supervisor/diagnose/progress/progress_diagnoser.h"
#include "supervisor/diagnose/saves/save_diagnoser.h"

namespace rankrun {

// All of a node's diagnosis, as one pure step.
struct Diagnosers {
  explicit Diagnosers(const JobSpec& job) : spec(job), saves(job), memory(job), progress(job) {}

  // It notes in the snapshot how the saves stand, since recycling goes by that.
  Step Next(NodeSnapshot& node, Instant now);

  const JobSpec& spec;
  SaveDiagnoser saves;
  MemoryDiagnoser memory;
  ProgressDiagnoser progress;
  LossWatch losses;
};

}  // namespace rankrun
