#include "supervisor/supervisor.h"

#include <malloc.h>
#include <unistd.h>

#include "base/exit_codes.h"
#include "host/process/spawn.h"
#include "signals/isolation.h"
#include "signals/router.h"
#include "signals/startup_guard.h"
#include "supervisor/debugging.h"
#include "supervisor/diagnose/failure/gpu_scene.h"
#include "supervisor/failure_inquiry.h"
#include "supervisor/keeper/keeper.h"
#include "supervisor/logs/output_recorder.h"
#include "supervisor/ranks/attempt_cleaner.h"
#include "supervisor/ranks/blockage_watch.h"
#include "supervisor/ranks/save_folder.h"
#include "supervisor/ranks/terminal_modes.h"
#include "supervisor/report/report_json.h"
#include "supervisor/status/local_status.h"
#include "supervisor/status/metrics_server.h"
#include "supervisor/status/status_server.h"

namespace rankrun {

namespace {

// Carries events to the policy and its actions to the world.
class Supervisor {
 public:
  explicit Supervisor(const JobSpec& spec)
      : spec_(spec), policy_(spec.rules, spec.rendezvous.quorum, DescribeThisNode(spec)) {}

  Result<RunResult> Run(const RunScope& scope, int signal_feed) {
    // torchrun closes these, but a command under `exec` may need one, such as MPI's PMI_FD.
    std::vector<int> fds_for_ranks = spec_.has_ranks() ? std::vector<int>() : InheritedFds();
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
    return RunResult{policy_.verdict(), policy_.speaks_for_job(), ranks_.was_warned(),
                     policy_.plan().counters.lessons.exclusions};
  }

 private:
  Status Prepare(const RunScope& scope, std::vector<int> fds_for_ranks, int64_t open_files) {
    const StartupGuard guard(spec_.stop_signals);
    RANKRUN_TRY(store_.Reserve());
    MemoryPools pools;  // before this process is moved into a cgroup of its own
    RANKRUN_TRY(ranks_.Prepare(scope, std::move(fds_for_ranks), open_files));
    RunResources& resources = ranks_.resources();
    const auto told_to_stop_at = [this] { return signals_->told_to_stop_at(); };
    observer_.emplace(loop_, Observer::Parts{spec_, policy_, resources, ranks_.keepers(), console_},
                      std::move(pools), ObserverHandlers());
    RANKRUN_TRY(observer_->Start());
    reporter_.emplace(loop_, spec_, policy_, ranks_.logs(), console_, notifier_,
                      [this] { return diagnosis_->Saves(); });
    output_.emplace(loop_, ranks_.logs().rings(), spec_.ranks, reporter_->recorder(),
                    [this] { return observer_->Snapshot().InnerRanksByPid(); });
    debugging_.emplace(loop_, Debugging::Parts{*observer_, ranks_, surveyor_, console_});
    diagnosis_.emplace(loop_,
                       Diagnosis::Parts{spec_, *observer_, surveyor_, store_, *reporter_, console_,
                                        [this](Event event) { Handle(std::move(event)); }});
    diagnosis_->ListenForSaves(resources.journal_library().empty() ? "" : resources.path());
    inquiry_.emplace(
        loop_, FailureInquiry::Parts{spec_, *observer_, *diagnosis_, surveyor_, ranks_,
                                     [=] { return told_to_stop_at().has_value(); },
                                     [this](Event event) { OnKeeperEvent(std::move(event)); }});
    cleaner_.emplace(
        loop_, AttemptCleaner::Parts{resources, ranks_.keepers(), observer_->gpus(), ranks_.logs(),
                                     console_, spec_.rules.kill_timeout, told_to_stop_at,
                                     [this] { return policy_.expects_restart(); }});
    const auto status = [this] { return StatusNow(); };
    status_server_.emplace(
        loop_, resources.PathOf(kControlSocket), status,
        [this](const Order& order) { return TakeOrder(order); }, surveyor_);
    // Not during a restart, when a failed probe would have the pod killed.
    const auto has_failed = [this] {
      return policy_.plan().findings.failure && !policy_.expects_restart();
    };
    return metrics_server_.emplace(loop_, MetricsServer::Sources{status, has_failed}, console_)
        .Listen(spec_.metrics, spec_.health);
  }

  JobStatus StatusNow() {
    JobStatus status = StatusOf(spec_, policy_, diagnosis_->Saves());
    status.uptime_seconds = ToSeconds(Clock::now() - began_at_);
    status.restarts_warm = ranks_.preloader().is_warm();
    status.ranks = diagnosis_->Figures();
    status.gpus = reporter_->gpus();
    const NodeSnapshot& node = observer_->Snapshot();
    if (node.attempt.is_debugged && status.state == "running") status.state = "debugging";
    Pace pace = reporter_->is_in_attempt() ? node.PaceBy(&PaceLog::Lately) : Pace();
    pace.steps += reporter_->steps_of_ended_attempts();
    status.pace = FiguresOf(pace);
    return status;
  }

  Result<std::string> TakeOrder(const Order& order) {
    RANKRUN_ASSIGN(const std::string plan, AnswerTo(order, policy_, diagnosis_->Saves()));
    if (!order.is_immediate)
      console_.PrintMessage(fmt::format("the job {}, as its owner has asked", Printable(plan)));
    loop_.Post([this, order] { Handle(event::Ordered{order}); });
    return plan;
  }

  void OnNews(News news) {
    const bool is_sample = news.Get<news::RanksSampled>() != nullptr;
    const bool is_of_gpus = news.Get<news::GpusSampled>() != nullptr;
    diagnosis_->Take(std::move(news));
    if (is_of_gpus) reporter_->NoteGpus(diagnosis_->memory().used_gpus());
    if (!is_sample) return;
    if (observer_->Snapshot().first_backward_at()) reporter_->StepsHaveBegun();
    if (policy_.has_ranks_running() && !policy_.is_preflight())
      reporter_->recorder().AddRow([this] {
        return MemoryRowOf(diagnosis_->Figures(), policy_.plan().counters.attempts - 1);
      });
    WarnIfHistoryIsCut();
  }

  void OnKeeperEvent(Event event) {
    // A stop that was sent to the whole job is the cause, not this rank.
    if (const auto* exited = std::get_if<event::RankExited>(&event);
        exited != nullptr && !exited->status.ok())
      signals_->Poll();
    Handle(std::move(event));
  }

  Observer::Handlers ObserverHandlers() {
    return {
        .news = [this](News news) { OnNews(std::move(news)); },
        .imports_noted = [this] { ranks_.preloader().Learn(ranks_.resources().PathOf("imports")); },
        .debugging = [this](int64_t python,
                            const auto& message) { debugging_->Take(python, message); },
        .bytes_teed = [this](int slot) { return ranks_.logs().BytesTeed(slot); },
        .store = [this] { return store_.server(); }};
  }

  Surveyor::Handlers SurveyorHandlers() {
    return {.answer = [this](const Survey& question,
                             const auto& reply) { diagnosis_->Answer(question, reply); },
            .bulletin =
                [this](const Bulletin& bulletin) {
                  if (const auto* news = bulletin.Get<PostMortem>()) debugging_->Take(*news);
                  bulletin.Visit([this](const auto& one) { diagnosis_->Take(one); });
                }};
  }

  Cluster::Handlers ClusterHandlers() {
    Cluster::Handlers handlers;
    handlers.event = [this](Event event) { Handle(std::move(event)); };
    handlers.lease = [this](std::optional<Instant> until) { ranks_.keepers().SetLease(until); };
    handlers.mail = [this](const NodeId& from, const Json& body) { surveyor_.OnMail(from, body); };
    handlers.stranger = [this](Fd& connection) { return store_.Adopt(connection); };
    return handlers;
  }

  SignalRouter::Handlers SignalHandlers() {
    SignalRouter::Handlers handlers;
    handlers.stop = [this](int signal) {
      observer_->agents().Drain();
      diagnosis_->Take(event::StopRequested{signal});
      Handle(event::StopRequested{signal});
      if (!policy_.has_ranks_running()) console_.Hurry(kOutputGrace);
      observer_->gpus().Hurry(kOutputGrace);
    };
    handlers.interrupt = [this](const auto& stop) { debugging_->Interrupt(stop); };
    handlers.notify = [this](int signal) { ranks_.PassOnNotice(signal); };
    handlers.pause = [this] {
      ranks_.Pause();
      diagnosis_->Take(news::Pausing{});
      // The console's thread is about to stop with this process.
      for (int tries = 0; tries < 100 && !console_.Drained(); ++tries) usleep(1000);
    };
    handlers.resume = [this](Duration paused) {
      ranks_.Resume(paused);
      observer_->NoteResumed();
      diagnosis_->Take(event::Resumed{paused});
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
      observer_->FollowPolicy() ? diagnosis_->Take(news::AttemptBegan{})
                                : diagnosis_->Take(news::Tick{});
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

  void Do(const action::AwaitClearance& await) {
    blockage_.emplace(loop_, await.blockage, spec_.real_checkpoint_folder, observer_->gpus(),
                      [this] { loop_.Post([this] { Handle(event::BlockageCleared{}); }); });
  }

  void Do(const action::StartAttempt& start) {
    blockage_.reset();
    surveyor_.BeginAttempt(start.round, start.placement);
    reporter_->AttemptStarted(start.number);
    output_->BeginAttempt(start.number, start.placement.first_rank, start.placement.nodes);
    debugging_->BeginAttempt();
    ranks_.Start(*policy_.attempt(), start);
  }

  void Do(const action::Signal& signal) {
    if (signal.recipients != Recipients::kHandlers) reporter_->AttemptStopping();

    ranks_.Signal(signal);
  }

  void Do(const action::Kill& kill) { ranks_.Kill(kill.rank); }

  void Do(const action::PrintNotice& notice) { reporter_->PrintNotice(notice.cause); }

  void Do(const action::PrintMessage& print) { console_.PrintMessage(print.message); }

  void Do(const action::CleanUp& /*unused*/) {
    diagnosis_->Take(news::AttemptEnded{});
    ranks_.FreeDescriptors();
    if (!policy_.attempt()->succeeded()) terminal_.Restore();
    cleaner_->CleanUp(*policy_.attempt(), [this](Cleanup cleanup, std::string obstacle) {
      LendPortToRank0(false);
      store_.CloseExtras();
      observer_->agents().Drain();
      output_->EndAttempt();
      const NodeSnapshot& node = observer_->Snapshot();
      const PaceWatch& paces = diagnosis_->progress().paces();
      const MemoryDiagnoser& memory = diagnosis_->memory();
      reporter_->AttemptEnded(std::move(cleanup), paces.Paces(node, Clock::now()),
                              node.PaceBy(&PaceLog::Overall), node.first_backward_at());
      signals_->Poll();
      Handle(event::CleanupFinished{
          std::move(obstacle), memory.xids(), SeatsOf(node, memory.used_gpus()),
          ranks_.logs().rings()->TakeSteps(spec_.ranks), paces.was_node_slow(),
          std::ranges::any_of(node.trees(),
                              [](const Rank& tree) { return tree.startup.has_saved_on_error; })});
    });
  }

  void Do(const action::Announce& announce) { reporter_->Announce(announce.restart); }

  void Do(const action::Exit& /*unused*/) {
    using Failures = std::vector<std::string>;
    blockage_.reset();
    auto write_reports = reporter_->JobEnded();
    const auto finish_part = [this, parts = std::make_shared<int>(2)] {
      if (--*parts == 0) StopAfterOutput();
    };
    background_.Run<Failures>(
        [this, began = Clock::now()] {
          const std::optional<Instant> told_at = signals_->told_to_stop_at();
          return told_at && Clock::now() > std::max(began, *told_at) + kOutputGrace;
        },
        [write_reports = std::move(write_reports), mend = SaveMender(), close = ranks_.Close()] {
          Failures failures = write_reports();
          std::ranges::move(mend(), std::back_inserter(failures));
          close();
          return failures;
        },
        [this, finish_part](const std::optional<Failures>& failures) {
          is_disk_stuck_ = !failures;
          for (const std::string& failure :
               failures.value_or(Failures{"a disk does not answer, so --report may be missing"}))
            console_.PrintMessage(failure);
          finish_part();
        });
    cluster_.Close(finish_part);
  }

  // A job that goes on without this node may be saving again by now.
  std::function<std::vector<std::string>()> SaveMender() const {
    const Plan& plan = policy_.plan();
    if (!spec_.rules.is_unattended || !policy_.attempt() || plan.phase != Plan::Phase::kOver)
      return [] { return std::vector<std::string>(); };
    return [spec = spec_, saves = plan.saves, has_succeeded = plan.verdict.exit_code == 0] {
      return Describe(MendSaveFolder(spec, saves, has_succeeded), {spec.checkpoint_folder});
    };
  }

  void StopAfterOutput() {
    ended_at_ = Clock::now();
    notifier_.Hurry(Notifier::kPatienceAtEnd);
    AfterOutput([this] {
      WarnIfHistoryIsCut();
      if (const Bytes lost = console_.undelivered(); lost > 0) {
        console_.PrintMessage(FormatSize(lost) +
                              " of output was not shown, because nothing was reading it");
      }
      AfterOutput([this] { loop_.Stop(); });
    });
  }

  void WarnIfHistoryIsCut() {
    if (reporter_->recorder().has_lost_lines() && !std::exchange(has_warned_of_history_, true))
      console_.PrintMessage(
          "the disk of --log-dir is full or stuck, so the history for rankrun report has gaps");
  }

  void AfterOutput(std::function<void()> then) {
    awaiter_.Await(
        [this] {
          return notifier_.is_idle() && console_.Drained() &&
                 reporter_->recorder().IsFlushed(Clock::now() - ended_at_);
        },
        std::move(then));
  }

  const JobSpec& spec_;
  EventLoop loop_;
  Console console_;
  TerminalModes terminal_;
  NodePolicy policy_;
  std::deque<Event> events_;
  Timer deadline_{loop_, [this] { Handle(event::DeadlineReached{}); }};
  Awaiter awaiter_{loop_};
  Background background_{loop_};
  Instant began_at_ = Clock::now();
  Instant ended_at_;
  bool is_disk_stuck_ = false;
  bool has_warned_of_history_ = false;
  std::optional<SignalRouter> signals_;

  Notifier notifier_{loop_, spec_, console_};
  RankStore store_{loop_, spec_, console_};
  Cluster cluster_{loop_, spec_, console_, ClusterHandlers()};
  Surveyor surveyor_{loop_, cluster_, console_, SurveyorHandlers()};
  LocalRanks ranks_{loop_,
                    spec_,
                    console_,
                    {[this](Event event) { inquiry_->Add(std::move(event)); },
                     [this](pid_t pid) { return notifier_.Owns(pid); },
                     [this](pid_t pid, ExitStatus status) { notifier_.NoteExit(pid, status); }}};
  std::optional<Observer> observer_;
  std::optional<RunReporter> reporter_;
  std::optional<OutputRecorder> output_;
  std::optional<Debugging> debugging_;
  std::optional<Diagnosis> diagnosis_;
  std::optional<FailureInquiry> inquiry_;
  std::optional<AttemptCleaner> cleaner_;
  std::optional<BlockageWatch> blockage_;
  std::optional<MetricsServer> metrics_server_;
  std::optional<StatusServer> status_server_;
};

Result<RunResult> PrepareAndRun(const JobSpec& spec, int signal_feed) {
  RANKRUN_TRY(CheckProcIsOurs());
  for (const std::string& message : FinishDeadRunsBeforeStart(spec)) PrintMessageNow(message);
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
  // Left to itself, glibc raises this with each large block that is freed, and then keeps the
  // megabytes that trimming a log needs for a moment.
  mallopt(M_MMAP_THRESHOLD, 128 * kKiB);
  const Result<RunResult> result = PrepareAndRun(spec, signal_feed);
  if (result) return *result;
  const std::string& error = result.error().message;
  PrintMessageNow(error);
  if (spec.report_path) WriteReportOfError(*spec.report_path, kExitLauncherFailed, error);
  NotifyOfError(spec, kExitLauncherFailed, error);
  return {{kExitLauncherFailed, {}, error}};
}

}  // namespace rankrun
