#pragma once

#include "host/gpu/gpu.h"
#include "supervisor/model/gpu.h"
#include "supervisor/observe/job_trees.h"

namespace rankrun {

// Adds to the driver's snapshots whose each process is. It reads /proc, and so not on the loop.
class GpuSampler {
 public:
  struct Options {
    std::optional<std::string> visible_devices;
    size_t gpus_of_job = SIZE_MAX;
    bool has_budget = false;
  };

  explicit GpuSampler(Options options) : options_(std::move(options)) {}

  DriverSample Sample(const GpuSnapshot& snapshot, const JobTrees& trees, bool names_holders);
  // The first sample, without the job's own processes.
  const std::optional<DriverSample>& at_start() const { return at_start_; }

 private:
  DriverSample Annotate(const GpuSnapshot& snapshot) const;
  std::optional<RankId> Owner(pid_t pid, const JobTrees& trees);

  Options options_;
  std::optional<DriverSample> at_start_;
  // An old driver gives the host's pids, which can equal a container's by chance.
  std::set<pid_t> listed_at_start_;
  std::set<ProcessId> known_holders_;
};

// Names an outsider's program and user, which may wait for a directory server.
GpuTenant IdentifyTenant(GpuUser user, const RankId& failed, const JobTrees& trees);

}  // namespace rankrun
