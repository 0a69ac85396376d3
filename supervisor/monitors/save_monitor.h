#pragma once

#include <functional>
#include <optional>

#include "base/background.h"
#include "base/console.h"
#include "supervisor/agents/agent_server.h"
#include "supervisor/job_spec.h"
#include "supervisor/monitors/save_gate.h"
#include "supervisor/policy/node_policy.h"
#include "supervisor/report/save_diagnosis.h"

namespace rankrun {

// Follows the job's saves under --checkpoint-dir, and never touches them. It keeps a stop from
// cutting one off, and an attempt that has not resumed from writing over one.
class SaveMonitor {
 public:
  struct Handlers {
    std::function<void(Event)> event;
    std::function<void()> job_has_saved;
  };

  SaveMonitor(EventLoop& loop, const JobSpec& spec, const NodePolicy& policy,
              const AgentServer& agents, Console& console, Handlers handlers);

  // `run_folder` is empty if the job gets no journal library. `past_run` is its history's folder.
  void Listen(const std::string& run_folder, std::string past_run);
  void BeginAttempt();
  void EndAttempt();
  // Call after each event.
  void FollowPlan();
  // Nothing if saves are not watched.
  std::optional<SaveNews> News() const;
  // Whether this attempt goes on from the last save, as one after a recycle then would.
  bool gets_further() const;

 private:
  SaveGate::Answer Answer(const FileEvent& change, Duration waited);
  void Note(const FileEvent& event);
  void LookSoon(Duration delay);
  void Look();
  void Tell();
  int SavesBegun() const;
  bool HoldsStop() const;
  bool HasSignalArrived() const;
  void SayIfNotFurther();
  void LookForOtherJobs();

  const JobSpec& spec_;
  const NodePolicy& policy_;
  const AgentServer& agents_;
  Console& console_;
  Handlers handlers_;
  SaveGate gate_;
  SaveTracker tracker_;
  Background background_;
  Timer look_;
  std::optional<Instant> look_at_;
  std::string past_run_;
  bool is_on_ = false;
  bool is_watching_ = false;
  bool has_named_other_job_ = false;
  Saves of_job_;
  std::optional<Instant> saved_at_;

  struct OfAttempt {
    event::SavesChanged told;
    SaveProgress of_job;
    std::optional<SaveNews> to_resume;
    std::optional<Instant> steps_began_at;
    std::optional<Instant> stopping_since;
    std::optional<Instant> signalled_at;
    std::string forbidden;
    int reads = 0;
    int finished_at_stop = 0;
    int confirmed_parts = 0;
    int counted = 0;  // of this node's saves, when the job's last one was whole
    bool follows_saves = false;
    bool has_saved = false;
    bool was_torn_read = false;
    bool has_said_forbidden = false;
    bool has_said_not_further = false;
  } attempt_;
};

}  // namespace rankrun
