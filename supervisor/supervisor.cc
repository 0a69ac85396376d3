#include "supervisor/supervisor.h"

#include <unistd.h>

#include <deque>

#include "base/exit_codes.h"
#include "host/process/spawn.h"
#include "signals/isolation.h"
#include "signals/router.h"
#include "signals/startup_guard.h"
#include "supervisor/keeper/keeper.h"
#include "supervisor/monitors/cuda_oom_monitor.h"
#include "supervisor/monitors/exit_monitor.h"
#include "supervisor/monitors/group_monitor.h"
#include "supervisor/monitors/growth_monitor.h"
#include "supervisor/monitors/hang_monitor.h"
#include "supervisor/monitors/linger_monitor.h"
#include "supervisor/monitors/recycle_monitor.h"
#include "supervisor/monitors/renewal_monitor.h"
#include "supervisor/monitors/save_monitor.h"
#include "supervisor/monitors/stall_monitor.h"
#include "supervisor/nodes/missing_ranks_check.h"
#include "supervisor/ranks/local_ranks.h"
#include "supervisor/report/hang_diagnosis.h"
#include "supervisor/report/history_folder.h"
#include "supervisor/report/report_json.h"
#include "supervisor/report/run_reporter.h"
#include "supervisor/status/metrics_server.h"
#include "supervisor/status/status_server.h"

namespace rankrun {
namespace {

std::string PastRunFolder(const JobSpec& spec) {
  const Result<std::string> folder = HistoryFolder(spec.environment);
  if (!spec.keeps_history || !folder) return {};
  const std::string job = fmt::format("{} {} {}", spec.rendezvous.job, spec.rendezvous.port,
                                      Lookup(spec.environment, "SLURM_JOB_ID").value_or(""));
  return NewHistoryEntry(*folder, spec.is_alone() ? "" : job);
}

// Carries events to the policy and its actions to the world.
class Supervisor {
 public:
  explicit Supervisor(const JobSpec& spec)
      : spec_(spec), policy_(spec.rules, spec.rendezvous.quorum, DescribeThisNode(spec)) {}

  Result<RunResult> Run(const RunScope& scope, int signal_feed) {
    // torchrun closes these, but a command under `exec` may need one, such as MPI's PMI_FD.
    std::vector<int> fds_for_ranks = spec_.has_ranks ? std::vector<int>() : InheritedFds();
    const int64_t open_files = RaiseOpenFileLimit();
    RANKRUN_ASSIGN(SignalInbox inbox, SignalRouter::OpenInbox(spec_.stop_signals));
    signals_.emplace(loop_, std::move(inbox), spec_.stop_signals, SignalHandlers());
    RANKRUN_TRY(Prepare(scope, std::move(fds_for_ranks), open_files));
    if (signal_feed >= 0) signals_->AlsoTakeFrom(loop_, signal_feed);
    ranks_.WarmUp([this](const Status& warm) {
      warm ? cluster_.Start() : Handle(event::RendezvousFailed{warm.error().message});
    });
    loop_.Run();
    // A thread that is stuck on a dead disk cannot be joined.
    if (!ranks_.logs().flushed() || is_disk_stuck_) _exit(policy_.verdict().exit_code);
    return RunResult{policy_.verdict(), policy_.placement().node_rank, ranks_.was_warned()};
  }

 private:
  Status Prepare(const RunScope& scope, std::vector<int> fds_for_ranks, int64_t open_files) {
    const StartupGuard guard(spec_.stop_signals);
    RANKRUN_TRY(store_.Reserve());
    RANKRUN_TRY(ranks_.Prepare(scope, std::move(fds_for_ranks), open_files));
    const std::string past_run = PastRunFolder(spec_);
    recorder_.emplace(ranks_.logs().KeptRunFolder(), past_run, spec_.environment);
    reporter_.emplace(spec_, policy_, ranks_.logs(), console_, *recorder_,
                      [this] { return saves_->News(); });
    missing_ranks_.emplace(loop_, spec_, store_, ranks_.keepers(), query_, console_);
    activity_.emplace(loop_, ranks_.agents(), ranks_.keepers());
    growth_.emplace(ranks_.agents(), *activity_, ranks_.gpus());
    cuda_ooms_.emplace(loop_, spec_, ranks_.agents(), ranks_.keepers(), *activity_, ranks_.gpus(),
                       *growth_);
    groups_.emplace(loop_, spec_, ranks_.agents(), *activity_, store_, query_, console_);
    exits_.emplace(spec_.rules.shutdown_timeout, ranks_.agents(), ranks_.keepers(), ranks_.memory(),
                   *activity_, [this](Event event) { OnStuckExit(std::move(event)); });
    lingerers_.emplace(loop_, spec_.rules.linger, ranks_.keepers(),
                       [this](Event event) { Handle(std::move(event)); });
    PrepareForHangs();
    PrepareForLeaks(past_run);
    status_.emplace(spec_, policy_, *activity_, ranks_.gpus(), *growth_, *renewals_, *saves_,
                    *stragglers_);
    RANKRUN_TRY(
        metrics_server_.emplace(loop_, *status_, console_).Listen(spec_.metrics, spec_.health));
    status_server_.emplace(loop_, ranks_.resources().PathOf(kControlSocket), *status_, *activity_,
                           query_);
    return kOk;
  }

  void PrepareForHangs() {
    collectives_.emplace(loop_, ranks_.agents(), ranks_.keepers(), *activity_);
    hangs_.emplace(loop_, spec_, ranks_.resources(), ranks_.keepers(), *activity_, *collectives_,
                   query_, console_,
                   [this](const Hang& hang, const auto& stacks) { OnHang(hang, stacks); });
    stalls_.emplace(loop_, spec_, *collectives_, query_, *reporter_,
                    [this](Event event) { Handle(std::move(event)); });
    stragglers_.emplace(*collectives_, *activity_, ranks_.gpus(), query_, *reporter_);
  }

  void PrepareForLeaks(const std::string& past_run) {
    const auto on_event = [this](Event event) { Handle(std::move(event)); };
    renewals_.emplace(loop_, ranks_.agents(), *activity_, console_,
                      RenewalMonitor::Handlers{on_event, [this](int rank, Bytes freed) {
                                                 reporter_->LoaderRenewed(rank, freed);
                                               }});
    saves_.emplace(loop_, spec_, policy_, ranks_.agents(), console_,
                   SaveMonitor::Handlers{on_event, [this] {
                                           reporter_->JobHasSaved();
                                           recycles_->OnSave();
                                         }});
    const RunResources& resources = ranks_.resources();
    saves_->Listen(resources.journal_library().empty() ? "" : resources.path(), past_run);
    recycles_.emplace(
        loop_,
        RecycleMonitor::Parts{spec_, policy_, ranks_.agents(), ranks_.keepers(), *activity_,
                              ranks_.gpus(), *growth_, *renewals_, *saves_, console_},
        on_event);
  }

  void Annotate(MemorySnapshot& snapshot) {
    growth_->Annotate(snapshot);
    const MemorySpec& memory = spec_.memory;
    const bool of_ram = snapshot.resource == Resource::kRam;
    snapshot.has_budget = of_ram ? memory.has_rss_budget() : memory.has_vram_budget();
    snapshot.renews = memory.renew_share > 0;
    snapshot.watches_saves = !spec_.checkpoint_folder.empty();
  }

  void OnSamples(const Samples& samples) {
    activity_->Add(samples, [this](int slot) { return ranks_.logs().BytesTeed(slot); });
    if (policy_.has_ranks_running() && !policy_.attempt()->is_stopping() && !policy_.is_preflight())
      growth_->Look();
    if (std::ranges::any_of(ranks_.agents().startups(), [](const auto& slot) {
          return slot.second.first_backward_at.has_value();
        }))
      reporter_->StepsHaveBegun();
    recycles_->Look();
    groups_->Look();
    exits_->Look();
    stalls_->Look();
    stragglers_->Look();
    hangs_->LookForLastRank(policy_.plan().is_finishing);
    if (policy_.has_ranks_running() && !policy_.is_preflight())
      recorder_->AddRow([this] { return status_->MemoryNow(); });
    SayIfHistoryIsCut();
  }

  void OnHang(const Hang& hang, const std::vector<RankStack>& stacks) {
    Cause cause = Describe(hang);
    query_.SayOnOtherNodes(reporter_->ShowHungStacks(stacks, cause));
    Handle(event::Hung{std::move(cause)});
  }

  void OnStuckExit(Event event) {
    const auto* hung = std::get_if<event::Hung>(&event);
    if (hung == nullptr) return Handle(std::move(event));
    stalls_->Explain(hung->cause.traceback, hung->cause.exit_code,
                     [this, event] { Handle(event); });
  }

  void Explain(const event::RankExited& exited,
               const std::function<void(event::RankExited)>& then) {
    const std::optional<InnerFailure>& inner = exited.evidence.inner;
    const ExitStatus status = inner ? inner->status.value_or(exited.status) : exited.status;
    stalls_->Explain(exited.evidence.traceback, status.shell_code(), [this, exited, then] {
      cuda_ooms_->Explain(
          exited, [this, then](const event::RankExited& known) { groups_->Explain(known, then); });
    });
  }

  LocalRanks::Handlers RankHandlers() {
    LocalRanks::Handlers handlers;
    handlers.event = [this](Event event) { Handle(recycles_->Amend(std::move(event))); };
    handlers.renewal_due = [this](const RenewalDue& due) {
      if (policy_.has_ranks_running() && !policy_.attempt()->is_stopping()) renewals_->OnDue(due);
    };
    handlers.samples = [this](const auto& samples) { OnSamples(samples); };
    handlers.expects_restart = [this] { return policy_.expects_restart(); };
    handlers.explain = [this](const auto& exited, const auto& then) { Explain(exited, then); };
    handlers.annotate = [this](MemorySnapshot& snapshot) { Annotate(snapshot); };
    handlers.poll_signals = [this] { signals_->Poll(); };
    handlers.told_to_stop_at = [this] { return signals_->told_to_stop_at(); };
    return handlers;
  }

  Cluster::Handlers ClusterHandlers() {
    Cluster::Handlers handlers;
    handlers.event = [this](Event event) { Handle(std::move(event)); };
    handlers.lease = [this](std::optional<Instant> until) { ranks_.keepers().SetLease(until); };
    handlers.mail = [this](const NodeId& from, const Json& body) { query_.OnMail(from, body); };
    handlers.stranger = [this](Fd& connection) { return store_.Adopt(connection); };
    return handlers;
  }

  SignalRouter::Handlers SignalHandlers() {
    SignalRouter::Handlers handlers;
    handlers.stop = [this](int signal) {
      if (stalls_) stalls_->OnStopRequested();
      Handle(event::StopRequested{signal});
      if (!policy_.has_ranks_running()) console_.Hurry(kOutputGrace);
      ranks_.Hurry();
    };
    handlers.notify = [this](int signal) { ranks_.PassOnNotice(signal); };
    handlers.pause = [this] { ranks_.Pause(); };
    handlers.resume = [this](Duration paused) {
      ranks_.Resume(paused);
      activity_->OnResumed();
      collectives_->OnResumed();
      hangs_->StartAfresh();
      Handle(event::Resumed{paused});
    };
    handlers.reap = [this] { ranks_.keepers().Reap(); };
    return handlers;
  }

  // Events that arise while actions are being performed wait their turn.
  void Handle(Event event) {
    events_.push_back(std::move(event));
    if (events_.size() > 1) return;
    for (; !events_.empty(); events_.pop_front()) {
      const Actions actions = policy_.Step(events_.front(), Clock::now());
      if (saves_) saves_->FollowPlan();
      if (lingerers_ && policy_.attempt()) lingerers_->Follow(*policy_.attempt());
      for (const Action& action : actions) std::visit([&](const auto& one) { Do(one); }, action);
    }
    const std::optional<Instant> deadline = policy_.deadline();
    deadline ? deadline_.SetAt(*deadline) : deadline_.Cancel();
  }

  void Do(const action::Post& post) { cluster_.Post(post.state); }

  void Do(const action::Rejoin& rejoin) {
    reporter_->Rejoining(rejoin.cause);
    cluster_.Rejoin();
  }

  void Do(const action::PrepareStore& prepare) {
    LendPortToRank0(true);
    const Result<uint16_t> port = store_.Prepare(prepare.address);
    Handle(event::StoreReady{port.value_or(0), port ? "" : port.error().message});
  }

  void LendPortToRank0(bool lent) {
    if (store_.shares_port_with_rendezvous() && spec_.store.hosted_by_rank0)
      cluster_.LendPort(lent);
  }

  void Do(const action::StartAttempt& start) {
    const Attempt& attempt = *policy_.attempt();
    query_.BeginAttempt(start.round, start.placement);
    missing_ranks_->BeginAttempt(attempt, start);
    activity_->BeginAttempt(attempt, start.placement.first_rank);
    collectives_->BeginAttempt();
    hangs_->BeginAttempt(attempt, start);
    stalls_->BeginAttempt(attempt, start);
    stragglers_->BeginAttempt(attempt, start);
    groups_->BeginAttempt(attempt, start);
    exits_->BeginAttempt(attempt);
    growth_->BeginAttempt();
    renewals_->BeginAttempt();
    saves_->BeginAttempt();
    recycles_->BeginAttempt();
    reporter_->AttemptStarted(start.number);
    ranks_.Start(attempt, start);
  }

  void Do(const action::Signal& signal) {
    if (signal.recipients != Recipients::kHandlers) reporter_->AttemptStopping();
    recycles_->OnSignal(signal);
    ranks_.Signal(signal);
  }

  void Do(const action::Kill& kill) { ranks_.Kill(kill.rank); }

  void Do(const action::PrintNotice& notice) { reporter_->PrintNotice(notice); }

  void Do(const action::Say& say) { console_.Say(say.message); }

  void Do(const action::CleanUp& /*unused*/) {
    saves_->EndAttempt();
    stalls_->EndAttempt();
    ranks_.CleanUp(*policy_.attempt(), policy_.placement().first_rank,
                   [this](Cleanup cleanup, event::CleanupFinished finished) {
                     LendPortToRank0(false);
                     store_.CloseExtras();
                     reporter_->AttemptEnded(std::move(cleanup), stragglers_->Paces());
                     signals_->Poll();
                     Handle(std::move(finished));
                   });
  }

  void Do(const action::Announce& announce) { reporter_->Announce(announce.restart); }

  void Do(const action::Exit& /*unused*/) {
    using Failures = std::vector<std::string>;
    auto write_reports = reporter_->JobEnded();
    const auto finish_part = [this, parts = std::make_shared<int>(2)] {
      if (--*parts == 0) StopAfterOutput();
    };
    background_.Run<Failures>(
        [this, began = Clock::now()] {
          const std::optional<Instant> told_at = signals_->told_to_stop_at();
          return told_at && Clock::now() > std::max(began, *told_at) + kOutputGrace;
        },
        [write_reports = std::move(write_reports), close = ranks_.Close()] {
          Failures failures = write_reports();
          close();
          return failures;
        },
        [this, finish_part](const std::optional<Failures>& failures) {
          is_disk_stuck_ = !failures;
          for (const std::string& failure :
               failures.value_or(Failures{"a disk does not answer, so --report may be missing"}))
            console_.Say(failure);
          finish_part();
        });
    cluster_.Close(finish_part);
  }

  void StopAfterOutput() {
    ended_at_ = Clock::now();
    AfterOutput([this] {
      SayIfHistoryIsCut();
      if (const Bytes lost = console_.undelivered(); lost > 0) {
        console_.Say(FormatSize(lost) + " of output was not shown, because nothing was reading it");
      }
      AfterOutput([this] { loop_.Stop(); });
    });
  }

  void SayIfHistoryIsCut() {
    if (recorder_->has_lost_lines() && !std::exchange(said_history_is_cut_, true))
      console_.Say(
          "the disk of --log-dir is full or stuck, so the history for rankrun report has gaps");
  }

  void AfterOutput(std::function<void()> then) {
    awaiter_.Await(
        [this] { return console_.Drained() && recorder_->IsFlushed(Clock::now() - ended_at_); },
        std::move(then));
  }

  const JobSpec& spec_;
  EventLoop loop_;
  Console console_;
  NodePolicy policy_;
  std::deque<Event> events_;
  Timer deadline_{loop_, [this] { Handle(event::DeadlineReached{}); }};
  Awaiter awaiter_{loop_};
  Background background_{loop_};
  Instant ended_at_;
  bool is_disk_stuck_ = false;
  bool said_history_is_cut_ = false;
  std::optional<SignalRouter> signals_;

  RankStore store_{loop_, spec_, console_};
  Cluster cluster_{loop_, spec_, console_, ClusterHandlers()};
  ClusterQuery query_{loop_, cluster_, console_};
  LocalRanks ranks_{loop_, spec_, console_, RankHandlers()};
  std::optional<Recorder> recorder_;
  std::optional<RunReporter> reporter_;
  std::optional<MissingRanksCheck> missing_ranks_;
  std::optional<ActivityMonitor> activity_;
  std::optional<GrowthMonitor> growth_;
  std::optional<CudaOomMonitor> cuda_ooms_;
  std::optional<RenewalMonitor> renewals_;
  std::optional<SaveMonitor> saves_;
  std::optional<RecycleMonitor> recycles_;
  std::optional<CollectiveMonitor> collectives_;
  std::optional<HangMonitor> hangs_;
  std::optional<StallMonitor> stalls_;
  std::optional<StragglerMonitor> stragglers_;
  std::optional<GroupMonitor> groups_;
  std::optional<ExitMonitor> exits_;
  std::optional<LingerMonitor> lingerers_;
  std::optional<LocalStatus> status_;
  std::optional<MetricsServer> metrics_server_;
  std::optional<StatusServer> status_server_;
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
