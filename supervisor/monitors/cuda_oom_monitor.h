#pragma once

#include <functional>
#include "supervisor/job_spec.h"
#include "supervisor/monitors/growth_monitor.h"
#include "supervisor/policy/detectors/cuda_oom.h"

namespace rankrun {

// Gathers all that is known when a rank has failed with "CUDA out of memory", and explains it.
class CudaOomMonitor {
 public:
  CudaOomMonitor(EventLoop& loop, const JobSpec& spec, const AgentServer& agents,
                 const KeeperPool& keepers, ActivityMonitor& activity, GpuMonitor& gpus,
                 GrowthMonitor& growth)
      : environment_(spec.environment),
        agents_(agents),
        keepers_(keepers),
        activity_(activity),
        gpus_(gpus),
        growth_(growth),
        background_(loop) {}

  void Explain(event::RankExited exited, const std::function<void(event::RankExited)>& then);

 private:
  CudaOomScene SceneOf(const event::RankExited& exited, CudaOomMessage message,
                       const DriverSample& sample);
  GpuTenant Identify(const GpuUser& user, const event::RankExited& exited);

  const Environment& environment_;
  const AgentServer& agents_;
  const KeeperPool& keepers_;
  ActivityMonitor& activity_;
  GpuMonitor& gpus_;
  GrowthMonitor& growth_;
  Background background_;
};

}  // namespace rankrun
