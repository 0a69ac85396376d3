#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "supervisor/agents/agent_server.h"
#include "supervisor/cleanup/attempt_cleaner.h"
#include "supervisor/monitors/memory_monitor.h"
#include "supervisor/ranks/evidence_queue.h"
#include "supervisor/ranks/file_timer.h"
#include "supervisor/ranks/preflight_timer.h"
#include "supervisor/ranks/rank_starter.h"
#include "supervisor/report/kernel_gaps.h"

namespace rankrun {

// This node's ranks: it starts, watches and signals them, and cleans up after them, as it is told.
class LocalRanks {
 public:
  struct Handlers {
    std::function<void(Event)> event;
    MemoryMonitor::OnSamples samples;
    std::function<void()> poll_signals;
    std::function<std::optional<Instant>()> told_to_stop_at;
    std::function<bool()> expects_restart;
    std::function<void(event::RankExited, std::function<void(event::RankExited)>)> explain;
    Annotator annotate;
    std::function<void(const RenewalDue&)> renewal_due;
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
  void Hurry();
  void CleanUp(const Attempt& attempt, int first_rank, AttemptCleaner::Then then);
  // Returns what is left to do on the disk, for any thread.
  std::function<void()> Close();

  RunResources& resources() { return *resources_; }
  KeeperPool& keepers() { return *keepers_; }
  AgentServer& agents() { return agents_; }
  MemoryMonitor& memory() { return *memory_; }
  const RankLogs& logs() const { return *logs_; }
  GpuMonitor& gpus() { return *gpus_; }
  // Whether a notice was passed on in this attempt.
  bool was_warned() const { return was_warned_; }

 private:
  Status ReserveDescriptors();
  void OnFinding(MemoryFinding finding) const;
  void SayKernelGaps(KernelGapConcern concern);
  Status OpenFileTimer();
  std::set<pid_t> JobPids() const;
  EvidenceQueue::Handlers EvidenceHandlers();
  void OnAgentNews();
  std::optional<InnerRank> InnerRankOf(pid_t pid) const;
  void AskAgents(event::RankExited exited, const std::function<void(event::RankExited)>& then);
  void OnKeeperEvent(Event event);
  void OnEvidenceRead(Event event, bool has_error_file);
  void OnTimerExpired(const FileTimer::Expiry& expiry);

  EventLoop& loop_;
  const JobSpec& spec_;
  Console& console_;
  Handlers handlers_;
  EvidenceQueue evidence_{loop_, EvidenceHandlers()};
  AgentServer agents_{loop_, spec_.ranks, [this] { OnAgentNews(); }};
  Awaiter culprit_{loop_};
  std::map<int, pid_t> leaders_;
  std::map<int, Startup> startups_;  // as last passed on
  std::set<int> early_notices_;
  std::map<int, Timer> notices_;
  bool was_warned_ = false;
  bool said_turned_away_ = false;
  std::set<KernelGapConcern> said_gaps_;

  std::optional<RunResources> resources_;
  std::unique_ptr<FileTimer> file_timer_;
  std::map<int, std::string> expired_timers_;
  std::unique_ptr<RankLogs> logs_;
  Preloader preloader_{loop_, console_};
  std::optional<KeeperPool> keepers_;
  std::optional<MemoryMonitor> memory_;
  std::optional<GpuMonitor> gpus_;
  std::optional<RankStarter> starter_;
  std::optional<PreflightTimer> preflight_timer_;
  std::optional<AttemptCleaner> cleaner_;
  std::vector<Fd> reserve_;
};

}  // namespace rankrun
