#pragma once

// The facts of each failure in a log, as the launcher would have had them.

#include "supervisor/diagnose/log/log_run.h"
#include "supervisor/model/failure.h"

namespace rankrun {

struct LogFailure {
  FailureFacts facts;            // its rank is -1 if the log does not tell
  std::vector<LogQuote> quotes;  // first that of the failure itself
  int task = -1;
  bool is_of_launcher = false;
  bool is_interleaved = false;
  bool may_be_caught = false;
  bool has_only_local_rank = false;
};

// One for each rank that has failed, in the order of the log. Errors that no rank can be found for
// count as one each.
std::vector<LogFailure> FailuresIn(const LogRun& run);

}  // namespace rankrun
