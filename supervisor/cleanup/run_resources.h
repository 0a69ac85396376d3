#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/background.h"
#include "base/console.h"
#include "host/ipc/sweep.h"
#include "host/process/left_running.h"
#include "host/process/process_tag.h"
#include "host/run_folder.h"
#include "supervisor/cleanup/nesting.h"
#include "supervisor/cleanup/run_record.h"
#include "supervisor/cleanup/run_state.h"
#include "supervisor/model/job_spec.h"

namespace rankrun {

// Looks after a live run's folder, record, journal and cgroups, and sweeps its IPC objects.
class RunResources {
 public:
  // Without a usable folder the job still runs, with less protection and a warning.
  RunResources(EventLoop& loop, const JobSpec& spec, const RunScope& scope, Console& console);
  ~RunResources() { Closer()(); }

  // Work for any thread: it removes the folder, unless a later `rankrun clean` has work left in it.
  std::function<void()> Closer(bool sweeps_again = false);

  // These are null or empty where the feature is off or has no folder.
  const RunFolder* folder() const { return state_ ? &state_->folder() : nullptr; }
  std::string path() const { return state_ ? state_->folder().path() : ""; }
  std::string PathOf(std::string_view name) const;
  // If nothing looks at it, one serves all ranks.
  std::string HeartbeatFile(int rank) const {
    return PathOf(fmt::format("heartbeat.{}", spec_.hang_timeout > 0s ? rank : 0));
  }
  const std::optional<ProcessTag>& tag() const { return tag_; }
  std::optional<RankCgroups> cgroups() const {
    return state_ ? state_->record().cgroups : std::nullopt;
  }
  const std::shared_ptr<RunState>& state() const { return state_; }
  std::shared_ptr<Journal> journal() const {
    return {state_, state_ ? &state_->journal() : nullptr};
  }
  LeftRunning left_running() const {
    return {spec_.leave_running, tag_.value_or(ProcessTag()).value};
  }
  const std::string& journal_library() const { return journal_library_; }
  const std::string& agent_folder() const { return agent_folder_; }

  // On another thread, as freeing gigabytes takes seconds.
  void Sweep(std::function<void(SweepResult)> then);
  void KeepRecord() { keeps_record_ = true; }

 private:
  Status Open(const RunScope& scope);
  std::string Support(const std::string& name, std::string_view consequence);

  const JobSpec& spec_;
  Console& console_;
  Background background_;
  std::optional<ProcessTag> tag_ = NewProcessTag();
  std::shared_ptr<RunState> state_;
  std::optional<Nesting> nesting_;
  Fd support_folder_;
  double swept_at_ = UnixTime();
  std::string journal_library_;
  std::string agent_folder_;
  bool keeps_record_ = false;
  bool is_closed_ = false;
};

// Finishes this user's dead runs before a new one starts. Returns what is worth saying of it.
std::vector<std::string> FinishDeadRunsBeforeStart(const JobSpec& spec);

}  // namespace rankrun
