#pragma once

#include "host/process/left_running.h"
#include "supervisor/model/rank_id.h"

namespace rankrun {

// What any thread needs to find the job's processes in /proc.
struct JobTrees {
  std::vector<RankId> ranks;       // the rows of the table
  std::vector<ProcessId> keepers;  // by slot
  LeftRunning left_running;
  std::set<pid_t> recent_pids;

  // Parents come first.
  std::vector<Process> ProcessesOf(int slot) const;
  // The nearest rank at or above it.
  std::optional<RankId> OwnerOf(pid_t pid) const;
  // That the job has, or had a moment ago.
  std::set<pid_t> Pids() const;
};

}  // namespace rankrun
