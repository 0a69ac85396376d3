#pragma once

#include <functional>
#include <map>
#include <vector>

#include "supervisor/monitors/activity_monitor.h"
#include "supervisor/policy/detectors/hang_sample.h"
#include "supervisor/policy/detectors/tally_log.h"

namespace rankrun {

// Has the agents of this node's ranks count their collectives, and keeps what they tell.
class CollectiveMonitor {
 public:
  using Samples = std::vector<HangSample>;

  CollectiveMonitor(EventLoop& loop, AgentServer& agents, const KeeperPool& keepers,
                    ActivityMonitor& activity);

  void BeginAttempt();
  void OnResumed();

  const std::map<int64_t, TallyLog>& logs() const { return logs_; }  // by process
  int world_size() const { return world_size_; }
  const TallyLog* LogOf(const ActivityMonitor::Rank& rank) const;
  // As of now. A rank that has stopped telling is taken to wait for nobody.
  std::optional<CollectiveState> StateOf(const ActivityMonitor::Rank& rank) const;
  // Of all ranks, also those that have ended, from what they have told.
  Samples Sample();
  // The same, with fresh stacks of the ranks and loader workers that have stopped telling.
  void SampleAfresh(StackCollector::Fate fate, std::function<void(Samples)> then);

 private:
  struct Loader {
    int64_t rank_process = 0;
    Instant heard_at;
    std::optional<LoaderStack> stack;
  };

  void OnMessage(const PythonProcess& process, const AgentMessage& message);
  std::vector<LoaderStack> LoadersOf(int64_t rank_process) const;
  bool IsSilent(const ActivityMonitor::Rank& rank) const;
  HangSample SampleOf(const ActivityMonitor::Rank& rank) const;

  AgentServer& agents_;
  ActivityMonitor& activity_;
  StackCollector collector_;
  int world_size_ = 0;
  std::map<int64_t, TallyLog> logs_;
  std::map<int64_t, Loader> loaders_;  // of the ranks that wait for a batch, by process
};

}  // namespace rankrun
