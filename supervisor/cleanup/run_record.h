#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

#include "base/result.h"
#include "host/memory/rank_cgroups.h"

namespace rankrun {

// Where pids and System V ids mean what they meant to a run.
struct RunScope {
  std::string host;
  std::string machine_id;
  std::string boot_id;
  std::string container;  // the PID and IPC namespaces

  bool operator==(const RunScope&) const = default;
};

RunScope CurrentScope();

// What it takes to finish after a run whose launcher and keepers are all dead. It is stored as
// run.json in the run's folder, and every later release must read it: see docs/formats.md.
struct RunRecord {
  RunScope scope;
  pid_t launcher = 0;
  double started = 0;  // Unix time
  std::string command;
  uint64_t tag = 0;  // 0 if its processes carry none
  std::vector<std::string> keep_patterns;
  std::optional<RankCgroups> cgroups;
  std::vector<std::string> leave_running;
};

Status WriteRunRecord(const std::string& run_folder, const RunRecord& record);
// Error::number is ENOENT if there is none.
Result<RunRecord> ReadRunRecord(const std::string& run_folder);

}  // namespace rankrun
