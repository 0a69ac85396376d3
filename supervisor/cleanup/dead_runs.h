#pragma once

#include <string>
#include <vector>

#include "host/environment.h"
#include "host/run_folder.h"
#include "host/run_record.h"
#include "supervisor/outcome.h"

namespace rankrun {

// A folder in this user's state folder, and what was done about it.
struct FoundRun {
  enum class State { kAlive, kDead, kUnknowable };

  std::string folder;
  RunRecord record;
  State state = State::kUnknowable;
  std::string reason;  // why it is unknowable
  Cleanup cleanup;     // of a dead one
};

// Ends the processes of a dead run, removes its objects and, if nothing survived, its folder.
Cleanup FinishRun(const RunFolder& folder, const RunRecord& record, Duration patience,
                  bool dry_run = false);

// Finishes each of this user's runs that is provably dead, and touches no other.
std::vector<FoundRun> FinishDeadRuns(const Environment& environment,
                                     const std::vector<std::string>& keep_patterns,
                                     Duration patience, bool dry_run = false);

}  // namespace rankrun
