#include "supervisor/crew.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "base/exit_codes.h"
#include "base/text.h"
#include "signals/names.h"
#include "signals/tree.h"
#include "supervisor/cleanup/survivors.h"
#include "supervisor/evidence.h"
#include "supervisor/kernel_gaps.h"
#include "supervisor/preflight.h"
#include "supervisor/shm_advice.h"

namespace rankrun {
namespace {

constexpr size_t kDescriptorsToCleanUp = 8;
constexpr Duration kTimeToSignalAll = 200ms;
constexpr Duration kQuietStart = 5s;
constexpr Duration kLongestGpuRelease = 10s;

}  // namespace

Crew::Crew(EventLoop& loop, const JobSpec& spec, const Job& job, Console& console,
           Handlers handlers)
    : loop_(loop),
      spec_(spec),
      job_(job),
      console_(console),
      handlers_(std::move(handlers)),
      spec_for_threads_(std::make_shared<JobSpec>(spec)),
      slow_start_(loop, [this] {
        console_.Say(fmt::format(
            "the ranks will start once the disk answers; waiting for {} or their program",
            logs_->attempt_folder()));
      }) {}

Status Crew::Prepare(const RunScope& scope, std::vector<int> fds_for_ranks, int64_t open_files) {
  MemoryPools pools;  // before the janitor moves this process into a cgroup of its own
  janitor_.emplace(loop_, spec_, scope, console_);
  RANKRUN_TRY(ReserveDescriptors());
  RANKRUN_TRY(OpenFileTimer());
  RANKRUN_ASSIGN(logs_, RankLogs::Create(spec_, console_, janitor_->path()));
  keepers_.emplace(loop_,
                   KeeperPool::Options{.ranks = spec_.ranks,
                                       .folder = janitor_->folder(),
                                       .tag = janitor_->tag(),
                                       .cgroups = janitor_->cgroups(),
                                       .left_running = janitor_->left_running(),
                                       .uses_journal = !janitor_->journal_library().empty(),
                                       .report_path = spec_.report_path.value_or(""),
                                       .fds_for_ranks = std::move(fds_for_ranks),
                                       .open_files_for_ranks = open_files,
                                       .free_descriptors = [this] { reserve_.clear(); }},
                   preloader_, [this](Event event) { evidence_.Add(std::move(event)); });
  if (spec_.preload.empty()) keepers_->ForkKeepers();
  if (const auto warning = SmallShmWarning(ReadShmSpace())) console_.Say(*warning);
  SayKernelGaps(KernelGapConcern::kAllJobs);
  if (spec_.memory.has_rss_budget()) SayKernelGaps(KernelGapConcern::kBudgets);
  if (spec_.hang_timeout > 0s) SayKernelGaps(KernelGapConcern::kHangs);

  sampler_.emplace(loop_, spec_, *janitor_, std::move(pools), handlers_.event, handlers_.samples);
  const auto rank_of = [this](pid_t pid) { return keepers_->RankOf(pid); };
  const auto job_pids = [this] { return JobPids(); };
  gpus_.emplace(loop_, spec_, console_, job_pids,
                VramWatch(spec_, console_, rank_of, job_pids, handlers_.event),
                [this](UnifiedGpuUse use) { sampler_->NoteUnifiedGpuUse(std::move(use)); });
  return sampler_->Start();
}

void Crew::SayKernelGaps(KernelGapConcern concern) {
  if (!said_gaps_.insert(concern).second) return;
  for (const std::string& gap : KernelGaps(concern)) console_.Say(gap);
}

// Ranks may use up the rest, and cleaning up after them must not fail for that.
Status Crew::ReserveDescriptors() {
  while (reserve_.size() < kDescriptorsToCleanUp) {
    Fd spare(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0));
    if (!spare) return Fail("cannot open enough files; raise ulimit -n");
    reserve_.push_back(std::move(spare));
  }
  return kOk;
}

Status Crew::OpenFileTimer() {
  if (Lookup(spec_.environment, "TORCHELASTIC_ENABLE_FILE_TIMER") != "1") return kOk;
  const std::string path = LookupNonEmpty(spec_.environment, "TORCHELASTIC_TIMER_FILE")
                               .value_or(janitor_->PathOf("watchdog_timer"));
  if (path.empty()) return Fail("the file timer needs a path; set TORCHELASTIC_TIMER_FILE");
  RANKRUN_ASSIGN(file_timer_, FileTimer::Open(loop_, path, [this](const auto& expiry) {
                   OnTimerExpired(expiry);
                 }));
  return kOk;
}

void Crew::WarmUp(const std::function<void(const Status&)>& then) {
  if (spec_.preload.empty()) return then(kOk);
  const Result<RankCommand> command =
      MakeRankCommand(spec_, {.is_preloader = true,
                              .journal_library = janitor_->journal_library(),
                              .journal = JournalPath(janitor_->path())});
  command ? preloader_.Start(*command, spec_.preload, janitor_->tag(), then)
          : then(command.error());
}

void Crew::Start(const action::StartAttempt& start) {
  (void)ReserveDescriptors();
  expired_timers_.clear();
  was_warned_ = false;
  preflight_ends_at_.reset();
  preflight_overdue_.Cancel();
  evidence_.BeginAttempt();
  sampler_->BeginAttempt(start.is_preflight);
  gpus_->BeginAttempt(start.is_preflight);
  if (file_timer_) file_timer_->ForgetTimers();

  const std::string name = start.is_preflight ? fmt::format("preflight_{}", job_.state().round)
                                              : fmt::format("attempt_{}", start.number);
  LaunchOrder order{spec_for_threads_, janitor_->state(),
                    logs_->BeginAttempt(name, start.seat.first_rank)};
  for (int rank = 0; rank < spec_.ranks; ++rank) order.ranks.push_back(SettingFor(rank, start));
  start_phase_ = StartPhase::kWaitingForDisk;
  slow_start_.SetAfter(kQuietStart);
  background_.Run<std::vector<RankKit>>(
      // A disk that works is waited for, or folders would be made after the run's was removed.
      [this, give_up_at = Clock::now() + kOutputGrace] {
        return start_phase_ == StartPhase::kAbandoned && Clock::now() > give_up_at;
      },
      [order = std::move(order)] { return MakeLaunchKit(order); },
      [this, is_preflight = start.is_preflight](std::optional<std::vector<RankKit>>& kits) {
        slow_start_.Cancel();
        if (std::exchange(start_phase_, StartPhase::kDone) != StartPhase::kAbandoned)
          return Launch(std::move(*kits), is_preflight);
        for (int rank = 0; rank < spec_.ranks; ++rank) handlers_.event(event::TreeEmptied{rank});
      });
}

void Crew::Launch(std::vector<RankKit> kits, bool is_preflight) {
  if (is_preflight)
    preflight_overdue_.SetAt(*(preflight_ends_at_ = Clock::now() + spec_.preflight_timeout));
  for (int rank = 0; rank < spec_.ranks; ++rank) {
    Result<PerStream<Fd>> streams = logs_->OpenStreams(rank, std::move(kits[rank].files));
    const Result<RankCommand>& command = kits[rank].command;
    if (!streams) {
      keepers_->FailToStart({rank, kExitLauncherFailed, streams.error().message});
    } else if (!command) {
      keepers_->FailToStart(
          {rank, ExitCodeForUnrunnable(command.error()), command.error().message});
    } else {
      keepers_->StartRank(rank, *command, std::move(*streams), !is_preflight);
    }
  }
  logs_->StartTee();
  for (const int signal : std::exchange(early_notices_, {})) PassOnNotice(signal);
}

bool Crew::AbandonStart() {
  if (start_phase_ == StartPhase::kDone) return false;
  start_phase_ = StartPhase::kAbandoned;
  return true;
}

RankSetting Crew::SettingFor(int rank, const action::StartAttempt& start) const {
  return {
      .local_rank = rank,
      .seat = start.seat,
      .attempt = start.number,
      .restarts = start.restarts,
      .max_restarts = start.max_restarts,
      .is_preflight = start.is_preflight,
      .store_address = spec_.store.host.empty() ? start.master_address : spec_.store.host,
      .store_port = std::to_string(spec_.store.port != 0 ? spec_.store.port : start.master_port),
      .error_file = logs_->ErrorFile(rank),
      .timer_file = file_timer_ ? file_timer_->path() : "",
      .heartbeat_file = janitor_->HeartbeatFile(rank),
      .hook_folder = janitor_->hook_folder(),
      .traceback_file = janitor_->TracebackFile(rank),
      .journal_library = janitor_->journal_library(),
      .journal = JournalPath(janitor_->path()),
      .journal_spare = janitor_->state() ? janitor_->journal()->spare_path() : ""};
}

void Crew::Kill(int rank) {
  if (!AbandonStart()) keepers_->Order(rank, KeeperMessage::kKill);
}

void Crew::Signal(const action::Signal& signal) {
  if (AbandonStart()) return;
  if (signal.recipients == Recipients::kHandlers) SayKernelGaps(KernelGapConcern::kNotices);
  keepers_->Order(signal.rank,
                  signal.recipients == Recipients::kTree     ? KeeperMessage::kSignalTree
                  : signal.recipients == Recipients::kLeader ? KeeperMessage::kSignalLeader
                                                             : KeeperMessage::kNotify,
                  Json::Object{{"signal", signal.signal}});
}

// Slurm may be sending it to every process. A second copy could kill a rank that has already saved
// and is on its way out, so the keepers first get time to see theirs.
void Crew::PassOnNotice(int signal) {
  was_warned_ = true;
  if (start_phase_ != StartPhase::kDone) return (void)early_notices_.insert(signal);
  SayKernelGaps(KernelGapConcern::kNotices);
  if (!Lookup(spec_.environment, "SLURM_JOB_ID"))
    return keepers_->OrderAll(KeeperMessage::kNotify, Json::Object{{"signal", signal}});
  const auto pass_on = [this, signal] {
    keepers_->OrderAll(KeeperMessage::kNotify,
                       Json::Object{{"signal", signal}, {"unless_sent_to_all", true}});
  };
  notices_.try_emplace(signal, loop_, pass_on).first->second.SetAfter(kTimeToSignalAll);
}

void Crew::Pause() { keepers_->OrderAll(KeeperMessage::kPause); }

void Crew::Resume(Duration paused) {
  keepers_->OrderAll(KeeperMessage::kResume);
  if (file_timer_) file_timer_->Postpone(paused);
  if (preflight_ends_at_) preflight_overdue_.SetAt(*preflight_ends_at_ += paused);
}

void Crew::Hurry() {
  if (gpus_) gpus_->Hurry(kOutputGrace);
}

std::set<pid_t> Crew::JobPids() const {
  std::set<pid_t> pids = sampler_->RecentPids();
  for (int rank = 0; rank < spec_.ranks; ++rank) {
    for (const Process& process : keepers_->ProcessesOf(rank)) pids.insert(process.id.pid);
  }
  std::erase_if(pids, [left = janitor_->left_running()](pid_t pid) { return left.IsMarked(pid); });
  return pids;
}

EvidenceQueue::Handlers Crew::EvidenceHandlers() {
  return {
      .files_of =
          [this](int rank) {
            return EvidenceFiles{janitor_->TracebackFile(rank), logs_->ErrorFile(rank),
                                 logs_->HiddenStderr(rank)};
          },
      .ready = [this](Event event,
                      bool has_error_file) { OnKeeperEvent(std::move(event), has_error_file); }};
}

void Crew::OnKeeperEvent(Event event, bool has_error_file) {
  if (const auto* started = std::get_if<event::RankStarted>(&event)) {
    sampler_->Follow(started->rank, keepers_->KeeperOf(started->rank), started->pid);
  }
  auto* exited = std::get_if<event::RankExited>(&event);
  if (exited != nullptr && !exited->status.ok()) {
    handlers_.poll_signals();  // a stop that was sent to the whole job is the cause, not this rank
    const int rank = exited->rank;
    if (has_error_file) logs_->NoteErrorFile(rank);
    ExplainBusError(sampler_->TightestShm(), *exited);
    if (expired_timers_.contains(rank))
      exited->evidence.details.push_back({"why", expired_timers_[rank]});
    sampler_->ExplainOomKill(*exited);
  }
  handlers_.event(std::move(event));
}

void Crew::OnTimerExpired(const FileTimer::Expiry& expiry) {
  for (int rank = 0; rank < spec_.ranks; ++rank) {
    for (const Process& process : keepers_->ProcessesOf(rank)) {
      if (process.id.pid != expiry.pid) continue;
      expired_timers_[rank] =
          fmt::format("the watchdog timer {} of pid {} expired, so it was sent {}",
                      Quoted(expiry.scope), expiry.pid, SignalName(expiry.signal));
      keepers_->Order(rank, KeeperMessage::kSignalMember,
                      Json::Object{{"pid", expiry.pid}, {"signal", expiry.signal}});
    }
  }
}

void Crew::OnPreflightOverdue() {
  using Notes = std::vector<std::pair<int, std::string>>;
  preflight_ends_at_.reset();
  Notes blank;
  std::map<int, std::string> files;
  for (int rank = 0; rank < spec_.ranks; ++rank) {
    if (!job_.attempt()->ranks()[rank].running()) continue;
    blank.emplace_back(rank, "");
    files[rank] = logs_->ErrorFile(rank);
  }
  if (blank.empty()) return;
  background_.Run<Notes>(
      kQuietStart,
      [notes = blank, files]() mutable {
        for (auto& [rank, text] : notes) text = ReadErrorText(files.at(rank));
        return notes;
      },
      [this, blank, round = job_.state().round](const std::optional<Notes>& notes) {
        if (round == job_.state().round)
          handlers_.event(BlameForSlowPreflight(notes.value_or(blank), spec_.preflight_timeout));
      });
}

void Crew::CleanUp(std::function<void(Cleanup, event::CleanupFinished)> then) {
  reserve_.clear();
  on_cleaned_ = std::move(then);
  EndedProcesses ended = keepers_->TakeEnded();
  cleanup_ = {.processes = ended.count};
  if (job_.attempt()->ended_stragglers()) cleanup_.stragglers = std::move(ended.names);
  for (int rank = 0; rank < spec_.ranks; ++rank) {
    for (const Process& process : keepers_->ProcessesOf(rank)) {
      cleanup_.survivors.push_back(
          fmt::format("rank {}: {}", job_.seat().first_rank + rank, DescribeSurvivor(process)));
    }
  }
  logs_->EndAttempt();
  janitor_->Sweep([this](SweepResult swept) {
    cleanup_.ipc = std::move(swept);
    AwaitGpuRelease();
  });
}

void Crew::AwaitGpuRelease() {
  const Duration patience = std::min(
      spec_.rules.kill_timeout, handlers_.told_to_stop_at() ? kOutputGrace : kLongestGpuRelease);
  gpus_->AwaitRelease(patience, job_.expects_restart(), [this](std::vector<std::string> held) {
    cleanup_.survivors.insert(cleanup_.survivors.end(), held.begin(), held.end());
    if (handlers_.told_to_stop_at()) console_.Hurry(kOutputGrace);
    awaiter_.Await(
        [this, began = Clock::now()] {
          const std::optional<Instant> told_at = handlers_.told_to_stop_at();
          return logs_->flushed() ||
                 (told_at && Clock::now() > std::max(began, *told_at) + 2 * kOutputGrace);
        },
        [this] { FinishCleanup(); });
  });
}

void Crew::FinishCleanup() {
  std::string obstacle = cleanup_.survivors.empty() ? "" : "its GPU memory was not released";
  if (!std::ranges::all_of(job_.attempt()->ranks(), &RankHistory::tree_empty)) {
    obstacle = "processes of this attempt are still alive";
    janitor_->KeepRecord();
  }
  std::exchange(on_cleaned_, {})(std::move(cleanup_), {obstacle, gpus_->xids()});
}

std::function<void()> Crew::Close() {
  reserve_.clear();
  keepers_->Dismiss();
  preloader_.Stop();
  const bool was_warm = !spec_.preload.empty();  // what the imports made has outlived every attempt
  if (was_warm) KillTree([this] { return keepers_->AdoptedRoots(); }, janitor_->left_running());
  return
      [close = janitor_->Closer(was_warm), timer_file = file_timer_ ? file_timer_->Disown() : ""] {
        if (!timer_file.empty()) unlink(timer_file.c_str());
        close();
      };
}

}  // namespace rankrun
