#include "supervisor/supervisor.h"

#include <unistd.h>

#include <deque>

#include "base/exit_codes.h"
#include "host/spawn.h"
#include "signals/isolation.h"
#include "signals/router.h"
#include "signals/startup_guard.h"
#include "supervisor/chronicle.h"
#include "supervisor/crew.h"
#include "supervisor/inspect/observatory.h"
#include "supervisor/keeper/keeper.h"
#include "supervisor/nodes/roll_call.h"
#include "supervisor/report.h"

namespace rankrun {
namespace {

// Carries events to the policy and its actions to the world.
class Supervisor {
 public:
  explicit Supervisor(const JobSpec& spec)
      : spec_(spec), job_(spec.rules, spec.meeting.quorum, DescribeThisNode(spec)) {}

  Result<RunResult> Run(const RunScope& scope, int signal_feed) {
    // torchrun closes these, but a command under `exec` may need one, such as MPI's PMI_FD.
    std::vector<int> fds_for_ranks = spec_.has_ranks ? std::vector<int>() : InheritedFds();
    const int64_t open_files = RaiseOpenFileLimit();
    RANKRUN_ASSIGN(SignalInbox inbox, SignalRouter::OpenInbox(spec_.stop_signals));
    signals_.emplace(loop_, std::move(inbox), spec_.stop_signals, SignalHandlers());
    RANKRUN_TRY(Prepare(scope, std::move(fds_for_ranks), open_files));
    if (signal_feed >= 0) signals_->AlsoTakeFrom(loop_, signal_feed);
    crew_.WarmUp([this](const Status& warm) {
      warm ? cluster_.Start() : Handle(event::MeetingFailed{warm.error().message});
    });
    loop_.Run();
    // A thread that is stuck on a dead disk cannot be joined.
    if (!crew_.logs().flushed() || is_disk_stuck_) _exit(job_.verdict().exit_code);
    return RunResult{job_.verdict(), job_.seat().node_rank, crew_.was_warned()};
  }

 private:
  Status Prepare(const RunScope& scope, std::vector<int> fds_for_ranks, int64_t open_files) {
    const StartupGuard guard(spec_.stop_signals);
    RANKRUN_TRY(store_.Reserve());
    RANKRUN_TRY(crew_.Prepare(scope, std::move(fds_for_ranks), open_files));
    recorder_.emplace(crew_.logs().KeptRunFolder());
    chronicle_.emplace(spec_, job_, crew_.logs(), console_, *recorder_);
    roll_call_.emplace(loop_, spec_, job_, store_, crew_.keepers(), survey_, console_);
    observatory_.emplace(
        Observatory::Parts{loop_, spec_, job_, console_, crew_.janitor(), crew_.keepers(),
                           crew_.logs(), crew_.vram(), survey_, *recorder_},
        [this](Event event) { Handle(std::move(event)); });
    return observatory_->Listen();
  }

  Crew::Handlers CrewHandlers() {
    Crew::Handlers handlers;
    handlers.event = [this](Event event) { Handle(std::move(event)); };
    handlers.samples = [this](const auto& samples) {
      observatory_->OnSamples(samples);
      SayIfHistoryIsCut();
    };
    handlers.poll_signals = [this] { signals_->Poll(); };
    handlers.told_to_stop_at = [this] { return signals_->told_to_stop_at(); };
    return handlers;
  }

  Cluster::Handlers ClusterHandlers() {
    Cluster::Handlers handlers;
    handlers.event = [this](Event event) { Handle(std::move(event)); };
    handlers.lease = [this](std::optional<Instant> until) { crew_.keepers().SetLease(until); };
    handlers.mail = [this](const NodeId& from, const Json& body) { survey_.OnMail(from, body); };
    handlers.stranger = [this](Fd& connection) { return store_.Adopt(connection); };
    return handlers;
  }

  SignalRouter::Handlers SignalHandlers() {
    SignalRouter::Handlers handlers;
    handlers.stop = [this](int signal) {
      Handle(event::StopRequested{signal});
      if (!job_.has_ranks_running()) console_.Hurry(Crew::kOutputGrace);
      crew_.Hurry();
    };
    handlers.notify = [this](int signal) { crew_.PassOnNotice(signal); };
    handlers.pause = [this] { crew_.Pause(); };
    handlers.resume = [this](Duration paused) {
      crew_.Resume(paused);
      observatory_->OnResumed();
      Handle(event::Resumed{paused});
    };
    handlers.reap = [this] { crew_.keepers().Reap(); };
    return handlers;
  }

  // Events that arise while actions are being performed wait their turn.
  void Handle(Event event) {
    events_.push_back(std::move(event));
    if (events_.size() > 1) return;
    for (; !events_.empty(); events_.pop_front()) {
      for (const Action& action : job_.Step(events_.front(), Clock::now()))
        std::visit([&](const auto& one) { Do(one); }, action);
    }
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
    roll_call_->BeginAttempt();
    observatory_->BeginAttempt();
    chronicle_->AttemptStarted(start.number);
    crew_.Start(start);
  }

  void Do(const action::Signal& signal) {
    if (signal.recipients != Recipients::kHandlers) chronicle_->AttemptStopping();
    crew_.Signal(signal);
  }

  void Do(const action::Kill& kill) { crew_.Kill(kill.rank); }

  void Do(const action::Tell& tell) { chronicle_->Tell(tell); }

  void Do(const action::Say& say) { console_.Say(say.message); }

  void Do(const action::CleanUp& /*unused*/) {
    crew_.CleanUp([this](Cleanup cleanup, event::CleanupFinished finished) {
      LendPortToRank0(false);
      chronicle_->AttemptEnded(std::move(cleanup));
      signals_->Poll();
      Handle(std::move(finished));
    });
  }

  void Do(const action::Announce& announce) { chronicle_->Announce(announce.interlude); }

  void Do(const action::Exit& /*unused*/) {
    using Failures = std::vector<std::string>;
    auto write_reports = chronicle_->JobEnded();
    const auto finish_part = [this, parts = std::make_shared<int>(2)] {
      if (--*parts == 0) StopAfterOutput();
    };
    background_.Run<Failures>(
        [this, began = Clock::now()] {
          const std::optional<Instant> told_at = signals_->told_to_stop_at();
          return told_at && Clock::now() > std::max(began, *told_at) + Crew::kOutputGrace;
        },
        [write_reports = std::move(write_reports), close = crew_.Close()] {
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
        [this, give_up_at = Clock::now() + Crew::kOutputGrace] {
          return console_.Drained() && (recorder_->flushed() || Clock::now() > give_up_at);
        },
        std::move(then));
  }

  const JobSpec& spec_;
  EventLoop loop_;
  Console console_;
  Job job_;
  std::deque<Event> events_;
  Timer deadline_{loop_, [this] { Handle(event::DeadlineReached{}); }};
  Awaiter awaiter_{loop_};
  Background background_{loop_};
  bool is_disk_stuck_ = false;
  bool said_history_is_cut_ = false;
  std::optional<SignalRouter> signals_;

  RankStore store_{loop_, spec_, console_};
  Cluster cluster_{loop_, spec_, console_, ClusterHandlers()};
  Survey survey_{loop_, cluster_, job_, console_};
  Crew crew_{loop_, spec_, job_, console_, CrewHandlers()};
  std::optional<Recorder> recorder_;
  std::optional<Chronicle> chronicle_;
  std::optional<RollCall> roll_call_;
  std::optional<Observatory> observatory_;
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
