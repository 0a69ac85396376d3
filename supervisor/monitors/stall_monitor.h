#pragma once

#include <functional>

#include "supervisor/monitors/collective_monitor.h"
#include "supervisor/nodes/cluster_query.h"
#include "supervisor/policy/detectors/stall.h"
#include "supervisor/report/run_reporter.h"

namespace rankrun {

// Says who waits for whom: when ranks have waited for long, when PyTorch's timeout ends their
// wait, and when the job is stopped meanwhile. It ends no job that would have gone on.
class StallMonitor {
 public:
  StallMonitor(EventLoop& loop, const JobSpec& spec, CollectiveMonitor& collectives,
               ClusterQuery& query, RunReporter& reporter, std::function<void(Event)> on_event);

  void BeginAttempt(const Attempt& attempt, const action::StartAttempt& start);
  // Call after each sample.
  void Look();
  void OnStopRequested();
  void EndAttempt();
  // Before a rank's failure is taken as that. If it is a timeout, event::Hung comes first.
  void Explain(const std::string& traceback, int exit_code, std::function<void()> then);

 private:
  using Fate = StackCollector::Fate;
  using OnSamples = std::function<void(const std::vector<HangSample>&, bool has_all_ranks)>;

  bool IsRunning() const;
  // The longest that a rank of this node has been waiting, and the longest gap before that.
  std::pair<Duration, Duration> LocalWait() const;
  void SampleAll(Fate fate, const OnSamples& then);
  void AskForNotice(Duration longest_gap);
  void AskForVerdict(int exit_code);
  void OnNotice(const Json& news);
  void OnVerdict(const Json& news);

  Duration least_wait_;
  CollectiveMonitor& collectives_;
  ClusterQuery& query_;
  RunReporter& reporter_;
  std::function<void(Event)> on_event_;
  const Attempt* attempt_ = nullptr;
  action::StartAttempt start_{};
  std::optional<Cause> notice_;       // of the stall that goes on
  std::optional<Duration> own_wait_;  // if this node gave that notice
  Instant stalled_at_;
  bool is_asking_ = false;
  Instant ask_at_;
  Instant asked_by_other_at_;
  std::optional<Instant> verdict_due_at_;
  int exit_code_ = 0;
  Timer take_turn_;
  Awaiter verdict_;
};

}  // namespace rankrun
