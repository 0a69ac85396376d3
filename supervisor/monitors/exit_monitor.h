#pragma once

#include <functional>
#include <map>

#include "supervisor/monitors/activity_monitor.h"
#include "supervisor/policy/detectors/stuck_exit.h"
#include "supervisor/sampling/traffic_meter.h"

namespace rankrun {

// Ends an attempt in which a rank has raised an exception and does not exit.
class ExitMonitor {
 public:
  ExitMonitor(Duration grace, const AgentServer& agents, const KeeperPool& keepers,
              MemoryMonitor& memory, ActivityMonitor& activity, std::function<void(Event)> on_event)
      : grace_(grace),
        agents_(agents),
        keepers_(keepers),
        memory_(memory),
        activity_(activity),
        on_event_(std::move(on_event)) {}

  void BeginAttempt(const Attempt& attempt);
  // Call after each sample.
  void Look();

 private:
  struct Exiting {
    StuckExit detector;
    TrafficMeter traffic;
  };

  bool IsTheRankItself(const ActivityMonitor::Rank& rank, const PythonProcess& process) const;
  void Report(const ActivityMonitor::Rank& rank, const PythonFailure& failure, bool ends);

  Duration grace_;
  const AgentServer& agents_;
  const KeeperPool& keepers_;
  MemoryMonitor& memory_;
  ActivityMonitor& activity_;
  std::function<void(Event)> on_event_;
  const Attempt* attempt_ = nullptr;
  std::map<int64_t, Exiting> exiting_;
};

}  // namespace rankrun
