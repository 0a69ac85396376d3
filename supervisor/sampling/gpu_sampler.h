#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "host/gpu/gpu.h"
#include "host/process/process.h"
#include "supervisor/policy/detectors/samples.h"

namespace rankrun {

// Adds to the driver's snapshots whose each process is.
class GpuSampler {
 public:
  struct Options {
    std::optional<std::string> visible_devices;
    size_t gpus_of_job = SIZE_MAX;
    std::function<std::optional<int>(pid_t)> rank_of;
    std::function<std::set<pid_t>()> job_pids;  // that it has, or had a moment ago
  };

  explicit GpuSampler(Options options) : options_(std::move(options)) {}

  DriverSample Sample(const GpuSnapshot& snapshot);
  // The first sample, without the job's own processes.
  const std::optional<DriverSample>& at_start() const { return at_start_; }
  // Nothing where device files have unusual names.
  std::optional<bool> JobHasOpen(int gpu) const;
  std::optional<int> MinorOf(int gpu) const;
  // A dead process's memory stays allocated while anything has the device file that it opened.
  std::vector<std::string> DeviceHolders(int gpu) const;

 private:
  DriverSample Annotate(const GpuSnapshot& snapshot) const;
  std::optional<int> Owner(pid_t pid);

  Options options_;
  std::optional<DriverSample> at_start_;
  // An old driver gives the host's pids, which can equal a container's by chance.
  std::set<pid_t> listed_at_start_;
  std::map<int, std::optional<int>> minors_;
  std::set<ProcessId> known_holders_;
};

}  // namespace rankrun
