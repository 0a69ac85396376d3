#pragma once

#include <functional>
#include <map>
#include <set>

#include "base/console.h"
#include "supervisor/monitors/activity_monitor.h"
#include "supervisor/policy/detectors/renewal.h"

namespace rankrun {

// Has loader workers renewed at --renew-loaders-at, and tells what comes of it.
class RenewalMonitor {
 public:
  struct Handlers {
    std::function<void(Event)> event;
    std::function<void(int rank, Bytes freed)> renewed;
  };

  RenewalMonitor(EventLoop& loop, AgentServer& agents, ActivityMonitor& activity, Console& console,
                 Handlers handlers);

  void BeginAttempt() { ranks_.clear(); }
  void OnDue(const RenewalDue& due);
  // In all attempts.
  int RenewalsOf(int rank) const { return renewals_.contains(rank) ? renewals_.at(rank) : 0; }
  bool has_renewed() const { return !renewals_.empty(); }
  // Whether some loader cannot be renewed, or some rank stays over its mark all the same.
  bool FallsShort() const;

 private:
  struct Rank {
    RenewalRounds rounds;
    bool has_said_too_little = false;
  };

  void OnMessage(const PythonProcess& process, const AgentMessage& message);
  void AskNext();
  int RankOf(const PythonProcess& worker);

  AgentServer& agents_;
  ActivityMonitor& activity_;
  Console& console_;
  Handlers handlers_;
  Timer ask_;
  std::map<std::pair<int, int64_t>, Rank> ranks_;  // by slot and, for an inner rank, its process
  std::map<int, int> renewals_;
  std::set<std::string> said_left_alone_;
};

}  // namespace rankrun
