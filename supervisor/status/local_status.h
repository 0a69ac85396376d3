#pragma once

#include "supervisor/monitors/activity_monitor.h"
#include "supervisor/monitors/gpu_monitor.h"
#include "supervisor/monitors/growth_monitor.h"
#include "supervisor/monitors/renewal_monitor.h"
#include "supervisor/monitors/save_monitor.h"
#include "supervisor/monitors/straggler_monitor.h"
#include "supervisor/policy/node_policy.h"
#include "supervisor/report/history.h"
#include "supervisor/status/job_status.h"

namespace rankrun {

// Gathers the status of this node.
class LocalStatus {
 public:
  LocalStatus(const JobSpec& spec, const NodePolicy& policy, ActivityMonitor& activity,
              const GpuMonitor& gpus, GrowthMonitor& growth, const RenewalMonitor& renewals,
              const SaveMonitor& saves, const StragglerMonitor& stragglers)
      : spec_(spec),
        policy_(policy),
        activity_(activity),
        gpus_(gpus),
        growth_(growth),
        renewals_(renewals),
        saves_(saves),
        stragglers_(stragglers) {}

  JobStatus Now() const;
  MemoryRow MemoryNow() const;
  // Not during a restart, when a failed probe would have the pod killed.
  bool HasFailed() const { return policy_.plan().findings.failure && !policy_.expects_restart(); }

 private:
  std::string State() const;

  const JobSpec& spec_;
  const NodePolicy& policy_;
  ActivityMonitor& activity_;
  const GpuMonitor& gpus_;
  GrowthMonitor& growth_;
  const RenewalMonitor& renewals_;
  const SaveMonitor& saves_;
  const StragglerMonitor& stragglers_;
  Instant began_ = Clock::now();
};

}  // namespace rankrun
