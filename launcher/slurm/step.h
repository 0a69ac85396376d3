#pragma once

// What Slurm says of the job and step that this process is in.

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/units.h"
#include "host/environment.h"

namespace rankrun {

struct SlurmStep {
  std::string id;  // "1234.0"
  std::vector<std::string> nodes;
  std::vector<int> tasks_per_node;
  int node = 0;
  int task = 0;
  int local_task = 0;
  int port = 0;  // the same on every node, and another for each step
  int gpus = 0;  // of this task

  int tasks() const;
};

struct SlurmMemory {
  Bytes bytes = 0;  // on this node
  // False for an amount for each CPU or GPU, which may be the site's default and not enforced.
  bool was_asked_for = false;
};

// The process that Slurm started, unless it has gone or is in another PID namespace.
std::optional<pid_t> FindSlurmTask(const Environment& environment);

// Nothing outside srun, and in the shells of salloc and `srun --pty`, whatever was inherited.
Result<std::optional<SlurmStep>> ReadSlurmStep(const Environment& environment);

// It asks the controller about variables that may be inherited and, if `is_needed`, missing ones.
std::optional<SlurmMemory> ReadSlurmMemory(const Environment& environment, bool in_step,
                                           bool is_needed);

// From SIGTERM to SIGKILL, by slurm.conf or else Slurm's default. Nothing outside a job.
std::optional<Duration> ReadKillWait(const Environment& environment);

}  // namespace rankrun
