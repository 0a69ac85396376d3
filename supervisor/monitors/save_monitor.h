#pragma once

#include <functional>
#include <optional>

#include "supervisor/agents/agent_server.h"
#include "supervisor/policy/detectors/saves.h"
#include "supervisor/policy/node_policy.h"
#include "supervisor/report/save_diagnosis.h"

namespace rankrun {

// Follows what the job's processes write and read under --checkpoint-dir, and never touches it.
class SaveMonitor {
 public:
  struct Handlers {
    std::function<void(Event)> event;
    std::function<void()> job_has_saved;
  };

  SaveMonitor(EventLoop& loop, std::string folder, const NodePolicy& policy, AgentServer& agents,
              Handlers handlers);

  Status Listen(const std::string& fifo_path);
  void BeginAttempt();
  void EndAttempt();
  // Call after each change of the plan.
  void FollowPlan();
  // Nothing without that flag.
  std::optional<SaveNews> News() const;

 private:
  void Read();
  void Look();
  void Tell();

  EventLoop& loop_;
  std::string folder_;
  const NodePolicy& policy_;
  const AgentServer& agents_;
  Handlers handlers_;
  Fd fifo_;
  std::optional<FdWatcher> watcher_;
  Timer look_{loop_, [this] { Look(); }};
  bool is_watching_ = false;
  bool will_look_ = false;
  SaveTracker tracker_;
  event::SavesChanged told_;
  Saves of_job_;
  std::optional<Instant> saved_at_;
};

}  // namespace rankrun
