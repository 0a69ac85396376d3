#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "supervisor/monitors/collective_monitor.h"
#include "supervisor/nodes/cluster_query.h"
#include "supervisor/policy/detectors/hang.h"
#include "supervisor/sampling/traffic_meter.h"

namespace rankrun {

// Samples the whole job when this node's ranks have gone quiet, and reports a hang. It also tells
// of a rank that runs on long after its peers.
class HangMonitor {
 public:
  using OnHang = std::function<void(const Hang&, const std::vector<RankStack>&)>;

  HangMonitor(EventLoop& loop, const JobSpec& spec, const RunResources& resources,
              const KeeperPool& keepers, ActivityMonitor& activity,
              const CollectiveMonitor& collectives, ClusterQuery& query, Console& console,
              OnHang on_hang);

  void BeginAttempt(const Attempt& attempt, const action::StartAttempt& start);
  // After a pause, too.
  void StartAfresh();
  // Call after each sample.
  void LookForLastRank(bool other_node_has_finished);

 private:
  using Stamp = std::pair<time_t, long>;
  struct Heartbeat {
    Stamp stamp;
    Instant seen_at;
  };

  bool IsRunning() const { return attempt_->is_undisturbed() && !start_.is_preflight; }
  void Look();
  void ReadHeartbeats(std::function<void()> then);
  std::optional<Duration> SinceHeartbeat(int local_rank) const;
  bool HasReasonToAsk() const;
  void AskIfStill();
  std::vector<HangSample> Sample(const std::vector<ActivityMonitor::Stack>& stacks);
  void Judge(const ClusterQuery::Answers& answers);
  void EndWithLastStacks(std::vector<HangSample> samples);

  Duration timeout_;
  bool needs_heartbeat_;
  const RunResources& resources_;
  const KeeperPool& keepers_;
  ActivityMonitor& activity_;
  const CollectiveMonitor& collectives_;
  ClusterQuery& query_;
  Console& console_;
  OnHang on_hang_;
  const Attempt* attempt_ = nullptr;
  action::StartAttempt start_{};
  HangDetector detector_{timeout_};
  Timer look_;
  Background background_;
  bool is_reading_ = false;
  bool is_asking_ = false;
  Instant fresh_at_;
  Instant asked_by_other_at_;
  std::map<int, Heartbeat> heartbeats_;
  std::map<int, TrafficMeter> traffic_;
  std::optional<Instant> look_for_last_rank_at_;
};

}  // namespace rankrun
