#pragma once

#include "host/ipc/sweep.h"
#include "supervisor/report/time_ledger.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

// What had to be removed after an attempt, and what could not be.
struct Cleanup {
  int64_t processes = 0;
  std::vector<std::string> lingering;  // the first few of those that outlived a clean exit
  std::vector<std::string> survivors;  // processes, and GPU memory that was not released
  SweepResult ipc;

  std::vector<std::string> Left() const {
    std::vector<std::string> left = survivors;
    left.insert(left.end(), ipc.left.begin(), ipc.left.end());
    return left;
  }

  void Add(const Cleanup& more) {
    processes += more.processes;
    ipc.Add(more.ipc);
    lingering.insert(lingering.end(), more.lingering.begin(), more.lingering.end());
    survivors.insert(survivors.end(), more.survivors.begin(), more.survivors.end());
  }
};

struct AttemptRecord {
  int number = 0;
  double started = 0;  // Unix time
  Duration lasted{};
  int nodes = 1;
  int world_size = 0;
  bool recycled = false;
  bool reformed = false;
  std::optional<Account> cause;  // without its traceback
  std::string action;            // what followed it, if another attempt did
};

// All that the report tells.
struct Outcome {
  int exit_code = 0;
  std::optional<Account> cause;
  std::string error;  // why rankrun could not run the job
  std::string run_id;
  Counters counters;
  std::optional<Placement> placement;    // in the last attempt
  std::vector<AttemptRecord> history;    // the latest attempts
  std::vector<RankHistory> ranks;        // of the last attempt
  std::optional<Account> first_failure;  // if a restart followed it
  Cleanup cleanup;                       // of all attempts
  int loader_renewals = 0;
  std::vector<RankPace> paces;  // in the last attempt
  Pace pace;
  std::optional<SaveNews> saves;
  std::optional<TimeUse> time;
};

}  // namespace rankrun
