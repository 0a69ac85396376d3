#pragma once

#include <string>
#include <vector>

#include "host/environment.h"
#include "host/ipc/journal.h"
#include "host/run_folder.h"
#include "supervisor/cleanup/run_record.h"
#include "supervisor/report/outcome.h"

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

struct FinishRules {
  std::vector<std::string> keep_patterns;  // besides the run's own
  Duration patience{};                     // with processes that outlast SIGKILL
  bool dry_run = false;
  // A launch is waiting, so a huge journal and known survivors are left to `rankrun clean`.
  bool hurries = false;
};

// Removes the objects of a run whose processes are gone, with those of dead runs nested in it.
// `began` is the Unix time from which unrecorded objects may be its own.
SweepResult SweepRun(Journal& journal, double began, FinishRules rules);

// Ends the processes of a dead run, removes its objects and, if nothing survived, its folder.
Cleanup FinishRun(const RunFolder& folder, const RunRecord& record, FinishRules rules);

// Finishes each of this user's runs that is provably dead, and touches no other.
std::vector<FoundRun> FinishDeadRuns(const Environment& environment, const FinishRules& rules);

}  // namespace rankrun
