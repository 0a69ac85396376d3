#pragma once

#include "supervisor/keeper/keeper_pool.h"
#include "supervisor/ranks/file_timer.h"
#include "supervisor/ranks/preflight_timer.h"
#include "supervisor/ranks/rank_starter.h"
#include "supervisor/report/kernel_gaps.h"

namespace rankrun {

// This node's ranks: it starts and signals them, as it is told.
class LocalRanks {
 public:
  struct Handlers {
    // What the keepers tell, and the end of a preflight that takes too long.
    std::function<void(Event)> event;
    std::function<bool(pid_t)> is_helper;
    std::function<void(pid_t, ExitStatus)> child_ended;
  };

  LocalRanks(EventLoop& loop, const JobSpec& spec, Console& console, Handlers handlers)
      : loop_(loop), spec_(spec), console_(console), handlers_(std::move(handlers)) {}

  // Makes its keepers, so it comes before any thread.
  Status Prepare(const RunScope& scope, std::vector<int> fds_for_ranks, int64_t open_files);
  // Imports the modules of --preload, if there are any.
  void WarmUp(const std::function<void(const Status&)>& then);
  void Start(const Attempt& attempt, const action::StartAttempt& start);
  void Signal(const action::Signal& signal);
  void Kill(int rank);
  void PassOnNotice(int signal);
  void Pause();
  void Resume(Duration paused);
  // Keeps these ranks stopped, and the file timers off, until it is given nothing.
  void Hold(std::optional<std::vector<RankId>> ranks);
  void SignalMember(int slot, pid_t pid, int signal);
  void FreeDescriptors() { reserve_.clear(); }
  // Returns what is left to do on the disk, for any thread.
  std::function<void()> Close();

  RunResources& resources() { return *resources_; }
  KeeperPool& keepers() { return *keepers_; }
  Preloader& preloader() { return preloader_; }
  RankLogs& logs() { return *logs_; }
  // In this attempt, by slot.
  const std::map<int, ExpiredTimer>& expired_timers() const { return expired_timers_; }
  // Whether a notice was passed on in this attempt.
  bool was_warned() const { return was_warned_; }

 private:
  Status ReserveDescriptors();
  void WarnOfKernelGaps(KernelGapConcern concern);
  Status OpenFileTimer();
  void SetHeld(const RankId& rank, bool is_held);
  void OnTimerExpired(const ExpiredTimer& timer);

  EventLoop& loop_;
  const JobSpec& spec_;
  Console& console_;
  Handlers handlers_;
  std::set<int> early_notices_;
  std::map<int, Timer> notices_;
  bool was_warned_ = false;
  std::set<KernelGapConcern> named_gaps_;
  std::optional<RunResources> resources_;
  std::unique_ptr<FileTimer> file_timer_;
  std::map<int, ExpiredTimer> expired_timers_;
  std::unique_ptr<RankLogs> logs_;
  Preloader preloader_{loop_, spec_, console_};
  std::optional<KeeperPool> keepers_;
  std::optional<RankStarter> starter_;
  std::optional<PreflightTimer> preflight_timer_;
  std::optional<std::vector<RankId>> held_;
  std::vector<Fd> reserve_;
};

}  // namespace rankrun
