#pragma once

#include <map>
#include <set>

#include "supervisor/monitors/collective_monitor.h"
#include "supervisor/monitors/gpu_monitor.h"
#include "supervisor/nodes/cluster_query.h"
#include "supervisor/policy/detectors/straggler.h"
#include "supervisor/report/run_reporter.h"

namespace rankrun {

// The first node compares the pace of all ranks, and tells the others what it finds.
class StragglerMonitor {
 public:
  StragglerMonitor(const CollectiveMonitor& collectives, ActivityMonitor& activity,
                   const GpuMonitor& gpus, ClusterQuery& query, RunReporter& reporter);

  void BeginAttempt(const Attempt& attempt, const action::StartAttempt& start);
  // Call after each sample.
  void Look();
  std::optional<RankPace> PaceOf(const ActivityMonitor::Rank& rank) const;
  std::vector<RankPace> Paces() const;

 private:
  void NoteThrottling();
  std::vector<PaceSample> Sample() const;
  void Judge(const std::vector<PaceSample>& samples);
  void OnDelays(const std::vector<Delay>& delays);

  const CollectiveMonitor& collectives_;
  ActivityMonitor& activity_;
  const GpuMonitor& gpus_;
  ClusterQuery& query_;
  RunReporter& reporter_;
  const Attempt* attempt_ = nullptr;
  action::StartAttempt start_{};
  Instant ask_at_;
  std::set<int> named_;           // in this attempt
  std::map<int, double> delays_;  // by rank
  std::map<int, Duration> delayed_;
  Instant delays_at_;
  std::map<int, ThrottleLog> throttling_;  // by rank
  Instant gpus_sampled_at_;
};

}  // namespace rankrun
