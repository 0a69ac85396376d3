#pragma once

// What other launchers have left. Nothing proves it abandoned, so only a person may remove it.

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "host/gpu/gpu.h"
#include "supervisor/cleanup/dead_runs.h"

namespace rankrun {

struct StrayProcess {
  Process process;
  std::string description;
  std::set<int> gpus;  // the N of /dev/nvidiaN
  std::optional<Bytes> gpu_memory;
  Duration age{};
};

struct StrayObject {
  IpcObject object;
  Bytes size = 0;
  Duration age{};
};

// This user's processes that hold a GPU and have lost their parent, with those below them.
// Desktop programs, services and the processes of rankrun's runs are not among them.
std::vector<StrayProcess> FindStrayProcesses(const GpuSnapshot& snapshot,
                                             const std::vector<FoundRun>& runs);

// This user's semaphores, and segments named as libraries name them, that nobody has open.
std::vector<StrayObject> FindStrayObjects(const std::vector<FoundRun>& runs,
                                          const std::vector<std::string>& keep_patterns);

// Returns those that outlast SIGKILL.
std::vector<std::string> KillStrays(const std::vector<StrayProcess>& strays, Duration patience);

}  // namespace rankrun
