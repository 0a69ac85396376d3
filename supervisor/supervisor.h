#pragma once

#include "supervisor/model/job_spec.h"
#include "supervisor/model/plan.h"

namespace rankrun {

struct RunResult {
  Verdict verdict;
  bool speaks_for_job = false;
  bool was_warned = false;  // a notice was passed on to the ranks of the last attempt
  std::vector<BadNode> exclusions;
};

// Runs the job to its end. Each byte read from `signal_feed` is taken as that signal.
RunResult Supervise(const JobSpec& spec, int signal_feed = -1);

}  // namespace rankrun
