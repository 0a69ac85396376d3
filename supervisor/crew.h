#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "supervisor/cleanup/janitor.h"
#include "supervisor/evidence_queue.h"
#include "supervisor/file_timer.h"
#include "supervisor/keeper/keeper_pool.h"
#include "supervisor/kernel_gaps.h"
#include "supervisor/launch_kit.h"
#include "supervisor/logs/rank_logs.h"
#include "supervisor/outcome.h"
#include "supervisor/watch/gpu_watch.h"
#include "supervisor/watch/sampler.h"

namespace rankrun {

// This node's ranks: it starts, watches and signals them, and cleans up after them, as it is told.
class Crew {
 public:
  struct Handlers {
    std::function<void(Event)> event;
    Sampler::OnSamples samples;
    std::function<void()> poll_signals;
    std::function<std::optional<Instant>()> told_to_stop_at;
  };

  // Once told to stop, rankrun waits no longer than this for a reader or a disk to take output.
  static constexpr Duration kOutputGrace = 2s;

  Crew(EventLoop& loop, const JobSpec& spec, const Job& job, Console& console, Handlers handlers);

  // Makes its keepers, so it comes before any thread.
  Status Prepare(const RunScope& scope, std::vector<int> fds_for_ranks, int64_t open_files);
  // Imports the modules of --preload, if there are any.
  void WarmUp(const std::function<void(const Status&)>& then);
  void Start(const action::StartAttempt& start);
  void Signal(const action::Signal& signal);
  void Kill(int rank);
  void PassOnNotice(int signal);
  void Pause();
  void Resume(Duration paused);
  void Hurry();
  // Shared memory, GPU memory and output, one after the other.
  void CleanUp(std::function<void(Cleanup, event::CleanupFinished)> then);
  // Returns what is left to do on the disk, for any thread.
  std::function<void()> Close();

  Janitor& janitor() { return *janitor_; }
  KeeperPool& keepers() { return *keepers_; }
  const RankLogs& logs() const { return *logs_; }
  const VramWatch& vram() const { return gpus_->vram(); }
  // Whether a notice was passed on in this attempt.
  bool was_warned() const { return was_warned_; }

 private:
  Status ReserveDescriptors();
  void SayKernelGaps(KernelGapConcern concern);
  Status OpenFileTimer();
  RankSetting SettingFor(int rank, const action::StartAttempt& start) const;
  std::set<pid_t> JobPids() const;
  void Launch(std::vector<RankKit> kits, bool is_preflight);
  // Whether the ranks had not started yet, and now never will.
  bool AbandonStart();
  EvidenceQueue::Handlers EvidenceHandlers();
  void OnKeeperEvent(Event event, bool has_error_file);
  void OnTimerExpired(const FileTimer::Expiry& expiry);
  void OnPreflightOverdue();
  void AwaitGpuRelease();
  void FinishCleanup();

  EventLoop& loop_;
  const JobSpec& spec_;
  const Job& job_;
  Console& console_;
  Handlers handlers_;
  Awaiter awaiter_{loop_};
  Background background_{loop_};
  EvidenceQueue evidence_{loop_, EvidenceHandlers()};
  std::shared_ptr<const JobSpec> spec_for_threads_;
  enum class StartPhase { kDone, kWaitingForDisk, kAbandoned } start_phase_ = StartPhase::kDone;
  std::set<int> early_notices_;
  Timer slow_start_;
  std::optional<Instant> preflight_ends_at_;
  Timer preflight_overdue_{loop_, [this] { OnPreflightOverdue(); }};
  std::map<int, Timer> notices_;
  bool was_warned_ = false;
  std::set<KernelGapConcern> said_gaps_;

  std::optional<Janitor> janitor_;
  std::unique_ptr<FileTimer> file_timer_;
  std::map<int, std::string> expired_timers_;
  std::unique_ptr<RankLogs> logs_;
  Preloader preloader_{loop_, console_};
  std::optional<KeeperPool> keepers_;
  std::optional<Sampler> sampler_;
  std::optional<GpuWatch> gpus_;
  std::vector<Fd> reserve_;
  Cleanup cleanup_;
  std::function<void(Cleanup, event::CleanupFinished)> on_cleaned_;
};

}  // namespace rankrun
