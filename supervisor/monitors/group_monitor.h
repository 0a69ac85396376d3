#pragma once

#include <functional>
#include <map>
#include <vector>

#include "base/background.h"
#include "supervisor/monitors/activity_monitor.h"
#include "supervisor/nodes/cluster_query.h"
#include "supervisor/nodes/rank_store.h"
#include "supervisor/policy/detectors/group.h"

namespace rankrun {

// Follows the ranks through init_process_group, and explains a group that does not form.
class GroupMonitor {
 public:
  GroupMonitor(EventLoop& loop, const JobSpec& spec, const AgentServer& agents,
               ActivityMonitor& activity, RankStore& store, ClusterQuery& query, Console& console);

  void BeginAttempt(const Attempt& attempt, const action::StartAttempt& start);
  // Call after each sample.
  void Look();
  // Adds to the evidence of a rank that failed while its group was forming.
  void Explain(event::RankExited exited, std::function<void(event::RankExited)> then);

 private:
  using GroupSamples = std::vector<GroupSample>;

  void SampleHere(const std::function<void(GroupSamples)>& then);
  void SampleAll(const std::function<void(const GroupSamples&, const GroupSetting&)>& then);
  void ServeOwnPort(const PythonProcess& process);

  bool has_ranks_;
  Duration patience_;
  const AgentServer& agents_;
  ActivityMonitor& activity_;
  RankStore& store_;
  ClusterQuery& query_;
  Console& console_;
  Background background_;
  const Attempt* attempt_ = nullptr;
  action::StartAttempt start_{};
  std::set<int> ports_tried_;
  Instant diagnose_at_;
};

}  // namespace rankrun
