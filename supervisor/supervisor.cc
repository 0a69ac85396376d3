#include "supervisor/supervisor.h"

#include <unistd.h>

#include <algorithm>
#include <deque>

#include "base/awaiter.h"
#include "base/exit_codes.h"
#include "base/text.h"
#include "host/spawn.h"
#include "signals/isolation.h"
#include "signals/names.h"
#include "signals/router.h"
#include "supervisor/chronicle.h"
#include "supervisor/cleanup/janitor.h"
#include "supervisor/cleanup/survivors.h"
#include "supervisor/evidence.h"
#include "supervisor/file_timer.h"
#include "supervisor/inspect/observatory.h"
#include "supervisor/keeper/keeper.h"
#include "supervisor/keeper/keeper_pool.h"
#include "supervisor/nodes/roll_call.h"
#include "supervisor/preflight.h"
#include "supervisor/report.h"
#include "supervisor/shm_advice.h"
#include "supervisor/watch/gpu_watch.h"
#include "supervisor/watch/sampler.h"

namespace rankrun {
namespace {

// Once told to stop, rankrun waits no longer than this for a reader or a disk to take output.
constexpr Duration kOutputGrace = 2s;
constexpr Duration kTimeToSignalAll = 200ms;
constexpr Duration kLongestGpuRelease = 10s;

// Carries events to the policy and its actions to the world.
class Supervisor {
 public:
  explicit Supervisor(const JobSpec& spec)
      : spec_(spec), job_(spec.rules, spec.meeting.quorum, DescribeThisNode(spec)) {}

  Result<RunResult> Run(const RunScope& scope, int signal_feed) {
    RANKRUN_TRY(Prepare(scope));
    if (signal_feed >= 0) signals_->AlsoTakeFrom(loop_, signal_feed);
    if (!spec_.is_alone()) keepers_->SpawnKeepersEarly();
    cluster_.Start();
    loop_.Run();
    gpus_.reset();
    sampler_.reset();
    file_timer_.reset();
    keepers_.reset();
    // A thread that is stuck on a dead disk cannot be joined.
    if (!logs_->flushed()) _exit(job_.verdict().exit_code);
    return RunResult{job_.verdict(), job_.seat().node_rank, was_warned_};
  }

 private:
  Status Prepare(const RunScope& scope) {
    // torchrun closes these, but a command under `exec` may need one, such as MPI's PMI_FD.
    std::vector<int> fds_for_ranks = spec_.has_ranks ? std::vector<int>() : InheritedFds();
    const int64_t open_files = RaiseOpenFileLimit();
    RANKRUN_TRY(TakeSignals());
    RANKRUN_TRY(store_.Reserve());
    MemoryPools pools;  // before the janitor moves this process into a cgroup of its own
    janitor_.emplace(loop_, spec_, scope, console_);
    RANKRUN_TRY(OpenFileTimer());
    RANKRUN_ASSIGN(logs_, RankLogs::Create(spec_, console_, janitor_->path()));
    recorder_.emplace(logs_->KeptRunFolder());
    chronicle_.emplace(spec_, job_, *logs_, console_, *recorder_);
    if (const auto warning = SmallShmWarning(ReadShmSpace())) console_.Say(*warning);

    keepers_.emplace(loop_,
                     KeeperPool::Options{.ranks = spec_.ranks,
                                         .folder = janitor_->folder(),
                                         .tag = janitor_->tag(),
                                         .cgroups = janitor_->cgroups(),
                                         .uses_journal = !janitor_->journal_library().empty(),
                                         .report_path = spec_.report_path.value_or(""),
                                         .fds_for_ranks = std::move(fds_for_ranks),
                                         .open_files_for_ranks = open_files},
                     [this](Event event) { OnKeeperEvent(std::move(event)); });
    const auto handle = [this](Event event) { Handle(std::move(event)); };
    sampler_.emplace(loop_, spec_, janitor_->journal(), std::move(pools), janitor_->cgroups(),
                     handle, [this](const auto& samples) { observatory_->OnSamples(samples); });
    RANKRUN_TRY(sampler_->Start());
    const auto rank_of = [this](pid_t pid) { return keepers_->RankOf(pid); };
    gpus_.emplace(
        loop_, spec_, console_, [this] { return JobPids(); },
        VramWatch(spec_, console_, rank_of, handle));
    roll_call_.emplace(loop_, spec_, job_, store_, *keepers_, survey_, console_);
    observatory_.emplace(Observatory::Parts{loop_, spec_, job_, console_, *janitor_, *keepers_,
                                            *logs_, gpus_->vram(), survey_, *recorder_},
                         handle);
    return observatory_->Listen();
  }

  Cluster::Handlers ClusterHandlers() {
    Cluster::Handlers handlers;
    handlers.event = [this](Event event) { Handle(std::move(event)); };
    handlers.lease = [this](std::optional<Instant> until) { keepers_->SetLease(until); };
    handlers.mail = [this](const NodeId& from, const Json& body) { survey_.OnMail(from, body); };
    handlers.stranger = [this](Fd& connection) { return store_.Adopt(connection); };
    return handlers;
  }

  std::set<pid_t> JobPids() const {
    std::set<pid_t> pids = sampler_->RecentPids();
    for (int rank = 0; rank < spec_.ranks; ++rank) {
      for (const Process& process : keepers_->ProcessesOf(rank)) pids.insert(process.id.pid);
    }
    return pids;
  }

  Status TakeSignals() {
    RANKRUN_ASSIGN(SignalInbox inbox, SignalRouter::OpenInbox(spec_.stop_signals));
    SignalRouter::Handlers handlers;
    handlers.stop = [this](int signal) {
      Handle(event::StopRequested{signal});
      if (!job_.has_ranks_running()) console_.Hurry(kOutputGrace);
      if (gpus_) gpus_->Hurry(kOutputGrace);
    };
    handlers.notify = [this](int signal) { PassOnNotice(signal); };
    handlers.pause = [this] { keepers_->OrderAll(KeeperMessage::kPause); };
    handlers.resume = [this](Duration paused) {
      keepers_->OrderAll(KeeperMessage::kResume);
      if (file_timer_) file_timer_->Postpone(paused);
      observatory_->OnResumed();
      Handle(event::Resumed{paused});
    };
    handlers.reap = [this] { keepers_->Reap(); };
    signals_.emplace(loop_, std::move(inbox), spec_.stop_signals, std::move(handlers));
    return kOk;
  }

  // Slurm may be sending it to every process. A second copy could kill a rank that has already
  // saved and is on its way out, so the keepers first get time to see theirs.
  void PassOnNotice(int signal) {
    was_warned_ = true;
    if (!Lookup(spec_.environment, "SLURM_JOB_ID")) {
      return keepers_->OrderAll(KeeperMessage::kNotify, Json::Object{{"signal", signal}});
    }
    const auto pass_on = [this, signal] {
      keepers_->OrderAll(KeeperMessage::kNotify,
                         Json::Object{{"signal", signal}, {"unless_sent_to_all", true}});
    };
    notices_.try_emplace(signal, loop_, pass_on).first->second.SetAfter(kTimeToSignalAll);
  }

  Status OpenFileTimer() {
    if (Lookup(spec_.environment, "TORCHELASTIC_ENABLE_FILE_TIMER") != "1") return kOk;
    const std::string path = LookupNonEmpty(spec_.environment, "TORCHELASTIC_TIMER_FILE")
                                 .value_or(janitor_->PathOf("watchdog_timer"));
    if (path.empty()) return Fail("the file timer needs a path; set TORCHELASTIC_TIMER_FILE");
    RANKRUN_ASSIGN(file_timer_, FileTimer::Open(loop_, path, [this](const auto& expiry) {
                     OnTimerExpired(expiry);
                   }));
    return kOk;
  }

  void OnTimerExpired(const FileTimer::Expiry& expiry) {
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

  void OnPreflightOverdue() {
    std::vector<std::pair<int, std::string>> notes;
    for (int rank = 0; rank < spec_.ranks; ++rank) {
      if (job_.attempt()->ranks()[rank].running())
        notes.emplace_back(rank, ReadErrorText(logs_->ErrorFile(rank)));
    }
    if (!notes.empty()) Handle(BlameForSlowPreflight(notes, spec_.preflight_timeout));
  }

  void OnKeeperEvent(Event event) {
    if (const auto* started = std::get_if<event::RankStarted>(&event)) {
      sampler_->Follow(started->rank, keepers_->KeeperOf(started->rank), started->pid);
    }
    auto* exited = std::get_if<event::RankExited>(&event);
    if (exited != nullptr && !exited->status.ok()) {
      signals_->Poll();  // a stop that was sent to the whole job is the cause, not this rank
      const int rank = exited->rank;
      GatherEvidence(
          {janitor_->TracebackFile(rank), logs_->ErrorFile(rank), logs_->HiddenStderr(rank)},
          job_.attempt()->ranks()[rank].pid, *exited);
      ExplainBusError(sampler_->TightestShm(), *exited);
      if (expired_timers_.contains(rank)) {
        exited->evidence.details.push_back({"why", expired_timers_[rank]});
      }
      sampler_->ExplainOomKill(*exited);
    }
    Handle(std::move(event));
  }

  // Events that arise while actions are being performed wait their turn.
  void Handle(Event event) {
    events_.push_back(std::move(event));
    if (events_.size() > 1) return;
    for (; !events_.empty(); events_.pop_front()) Perform(job_.Step(events_.front(), Clock::now()));
  }

  void Perform(const Actions& actions) {
    for (const Action& action : actions) std::visit([&](const auto& one) { Do(one); }, action);
    const std::optional<Instant> deadline = job_.deadline();
    deadline ? deadline_.SetAt(*deadline) : deadline_.Cancel();
  }

  void Do(const action::Post& post) { cluster_.Post(post.state); }

  void Do(const action::Rejoin& rejoin) {
    chronicle_->Rejoining(rejoin.cause);
    cluster_.Rejoin();
  }

  void Do(const action::PrepareStore& prepare) {
    LendPortToRank0(true);
    const Result<uint16_t> port = store_.Prepare(prepare.address);
    Handle(event::StoreReady{port.value_or(0), port ? "" : port.error().message});
  }

  void LendPortToRank0(bool lent) {
    if (store_.shares_port_with_meeting() && spec_.store.hosted_by_rank0) cluster_.LendPort(lent);
  }

  void Do(const action::StartAttempt& start) {
    expired_timers_.clear();
    was_warned_ = false;
    start.is_preflight ? preflight_overdue_.SetAfter(spec_.preflight_timeout)
                       : preflight_overdue_.Cancel();
    sampler_->BeginAttempt();
    gpus_->BeginAttempt();
    roll_call_->BeginAttempt();
    observatory_->BeginAttempt();
    if (file_timer_) file_timer_->ForgetTimers();
    chronicle_->AttemptStarted(start.number);

    Result<std::vector<PerStream<Fd>>> streams =
        logs_->BeginAttempt(start.is_preflight ? fmt::format("preflight_{}", job_.state().round)
                                               : fmt::format("attempt_{}", start.number),
                            start.seat.first_rank);
    for (int rank = 0; rank < spec_.ranks; ++rank) {
      if (!streams) {
        keepers_->FailToStart({rank, kExitLauncherFailed, streams.error().message});
        continue;
      }
      if (job_.state().round > 1) unlink(janitor_->TracebackFile(rank).c_str());
      const Result<RankCommand> command = MakeRankCommand(
          spec_,
          {.local_rank = rank,
           .seat = start.seat,
           .attempt = start.number,
           .restarts = start.restarts,
           .max_restarts = start.max_restarts,
           .is_preflight = start.is_preflight,
           .store_address = spec_.store.host.empty() ? start.master_address : spec_.store.host,
           .store_port =
               std::to_string(spec_.store.port != 0 ? spec_.store.port : start.master_port),
           .error_file = logs_->ErrorFile(rank),
           .timer_file = file_timer_ ? file_timer_->path() : "",
           .heartbeat_file = observatory_->HeartbeatFile(rank),
           .hook_folder = janitor_->hook_folder(),
           .traceback_file = janitor_->TracebackFile(rank),
           .journal_library = janitor_->journal_library(),
           .journal = JournalPath(janitor_->path())});
      if (command) {
        keepers_->StartRank(rank, *command, std::move((*streams)[rank]));
      } else {
        keepers_->FailToStart(
            {rank, ExitCodeForUnrunnable(command.error()), command.error().message});
      }
    }
  }

  void Do(const action::Signal& signal) {
    if (signal.recipients != Recipients::kHandlers) chronicle_->AttemptStopping();
    keepers_->Order(signal.rank,
                    signal.recipients == Recipients::kTree     ? KeeperMessage::kSignalTree
                    : signal.recipients == Recipients::kLeader ? KeeperMessage::kSignalLeader
                                                               : KeeperMessage::kNotify,
                    Json::Object{{"signal", signal.signal}});
  }

  void Do(const action::Kill& kill) { keepers_->Order(kill.rank, KeeperMessage::kKill); }

  void Do(const action::Tell& tell) { chronicle_->Tell(tell); }

  void Do(const action::Say& say) { console_.Say(say.message); }

  // Shared memory, GPU memory and output, one after the other.
  void Do(const action::CleanUp& /*unused*/) {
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

  void AwaitGpuRelease() {
    const Duration patience = std::min(
        spec_.rules.kill_timeout, signals_->told_to_stop_at() ? kOutputGrace : kLongestGpuRelease);
    gpus_->AwaitRelease(patience, job_.expects_restart(), [this](std::vector<std::string> held) {
      cleanup_.survivors.insert(cleanup_.survivors.end(), held.begin(), held.end());
      if (signals_->told_to_stop_at()) console_.Hurry(kOutputGrace);
      awaiter_.Await(
          [this, began = Clock::now()] { return logs_->flushed() || OutOfPatience(began); },
          [this] { FinishCleanup(); });
    });
  }

  void FinishCleanup() {
    std::string obstacle = cleanup_.survivors.empty() ? "" : "its GPU memory was not released";
    if (!std::ranges::all_of(job_.attempt()->ranks(), &RankHistory::tree_empty)) {
      obstacle = "processes of this attempt are still alive";
      janitor_->KeepRecord();
    }
    LendPortToRank0(false);
    chronicle_->AttemptEnded(std::move(cleanup_));
    signals_->Poll();
    Handle(event::CleanupFinished{obstacle, gpus_->xids()});
  }

  void Do(const action::Announce& announce) { chronicle_->Announce(announce.interlude); }

  void Do(const action::Exit& /*unused*/) {
    chronicle_->JobEnded();
    janitor_->Close();
    cluster_.Close([this] { StopAfterOutput(); });
  }

  void StopAfterOutput() {
    AfterOutput([this] {
      if (const Bytes lost = console_.undelivered(); lost > 0) {
        console_.Say(FormatSize(lost) + " of output was not shown, because nothing was reading it");
      }
      AfterOutput([this] { loop_.Stop(); });
    });
  }

  void AfterOutput(std::function<void()> then) {
    awaiter_.Await(
        [this, give_up_at = Clock::now() + kOutputGrace] {
          return console_.Drained() && (recorder_->flushed() || Clock::now() > give_up_at);
        },
        std::move(then));
  }

  bool OutOfPatience(Instant waiting_since) const {
    const std::optional<Instant>& told_at = signals_->told_to_stop_at();
    return told_at && Clock::now() > std::max(waiting_since, *told_at) + 2 * kOutputGrace;
  }

  const JobSpec& spec_;
  EventLoop loop_;
  Console console_;
  Job job_;
  std::deque<Event> events_;
  Timer deadline_{loop_, [this] { Handle(event::DeadlineReached{}); }};
  Timer preflight_overdue_{loop_, [this] { OnPreflightOverdue(); }};
  bool was_warned_ = false;
  std::map<int, Timer> notices_;

  Awaiter awaiter_{loop_};
  std::optional<SignalRouter> signals_;

  RankStore store_{loop_, spec_, console_};
  Cluster cluster_{loop_, spec_, console_, ClusterHandlers()};
  Survey survey_{loop_, cluster_, job_, console_};
  std::optional<Janitor> janitor_;
  std::unique_ptr<FileTimer> file_timer_;
  std::map<int, std::string> expired_timers_;
  std::unique_ptr<RankLogs> logs_;
  std::optional<KeeperPool> keepers_;
  std::optional<Sampler> sampler_;
  std::optional<GpuWatch> gpus_;
  std::optional<RollCall> roll_call_;
  std::optional<Recorder> recorder_;
  std::optional<Observatory> observatory_;
  std::optional<Chronicle> chronicle_;
  Cleanup cleanup_;
};

Result<RunResult> PrepareAndRun(const JobSpec& spec, int signal_feed) {
  RANKRUN_TRY(CheckProcIsOurs());
  for (const std::string& message : FinishDeadRunsBeforeStart(spec)) SayNow(message);
  const RunScope scope = CurrentScope();  // where a later sweeper will be: outside any isolation
  if (spec.isolate) {
    if (const Status isolated = Isolate(spec.stop_signals, kKeeperRole); !isolated) {
      return Fail(
          "--isolate is not possible here ({}); containers and some sites forbid user "
          "namespaces, so leave it out",
          isolated.error().message);
    }
  }
  return Supervisor(spec).Run(scope, signal_feed);
}

}  // namespace

RunResult Supervise(const JobSpec& spec, int signal_feed) {
  const Result<RunResult> result = PrepareAndRun(spec, signal_feed);
  if (result) return *result;
  const std::string& error = result.error().message;
  SayNow(error);
  if (spec.report_path) WriteReportOfError(*spec.report_path, kExitLauncherFailed, error);
  return {{kExitLauncherFailed, {}, error}};
}

}  // namespace rankrun
