#pragma once

#include <optional>
#include <string>
#include <vector>

#include "supervisor/status/job_status.h"

namespace rankrun {

struct RunningJob {
  std::string socket_path;
  JobStatus status;
  bool shares_our_pids = false;  // not so under --isolate, or in another container
};

// "job k3x9a0bq  train.py --lr 3e-4". One that does not answer has only its pid.
std::string Title(const JobStatus& job);
// This user's, on this machine, oldest first. `wanted` is an id, a launcher's pid, the start of a
// run id, or a part of the command; it is an error if nothing fits.
Result<std::vector<RunningJob>> FindRunningJobs(const std::optional<std::string>& wanted);
// It is an error if several fit, too.
Result<RunningJob> FindOneRunningJob(const std::optional<std::string>& wanted);
Result<Json> AskJob(const RunningJob& job, const std::string& request, Duration patience);

}  // namespace rankrun
