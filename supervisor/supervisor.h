#pragma once

#include "supervisor/model/job_spec.h"
#include "supervisor/model/plan.h"

namespace rankrun {

struct RunResult {
  Verdict verdict;
  int node_rank = 0;
  bool was_warned = false;  // a notice was passed on to the ranks of the last attempt
};

// Runs the job to its end. Each byte read from `signal_feed` is taken as that signal.
RunResult Supervise(const JobSpec& spec, int signal_feed = -1);

}  // namespace rankrun
