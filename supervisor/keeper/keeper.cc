#include "supervisor/keeper/keeper.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <set>
#include <thread>

#include "base/console.h"
#include "base/exit_codes.h"
#include "base/files.h"
#include "base/json_fields.h"
#include "base/text.h"
#include "host/ipc/claims.h"
#include "host/process/left_running.h"
#include "host/process/numa.h"
#include "host/process/process_tag.h"
#include "host/process/spawn.h"
#include "host/run_folder.h"
#include "signals/inbox.h"
#include "signals/reaper.h"
#include "signals/tree.h"
#include "supervisor/cleanup/dead_runs.h"
#include "supervisor/keeper/channel.h"
#include "supervisor/model/rules.h"
#include "supervisor/report/report_json.h"

namespace rankrun {
namespace {

constexpr size_t kMostEndedNamed = 8;
constexpr Duration kKillAgainAfter = 50ms;

// Closing either end of the pipe signals `owner`, however this process ends.
Result<Pipe> ArmPipe(pid_t owner, int signal) {
  RANKRUN_ASSIGN(Pipe pipe, MakePipe());
  for (const int end : {pipe.read.get(), pipe.write.get()}) {
    fcntl(end, F_SETOWN, owner);
    fcntl(end, F_SETSIG, signal);
    fcntl(end, F_SETFL, O_ASYNC);
  }
  return pipe;
}

// Has the kernel kill a process group when this process dies. gVisor would do so at once, so it is
// first tried with a signal that is blocked here.
Result<Pipe> ArmDeadMansSwitch(pid_t group) {
  static const bool kFiresAtOnce = [] {
    const Result<Pipe> trial = ArmPipe(getpid(), SIGIO);
    return !trial || TakePending(SIGIO);
  }();
  return kFiresAtOnce ? Result<Pipe>(Error()) : ArmPipe(-group, SIGKILL);
}

class Keeper {
 public:
  Keeper(Channel channel, SignalInbox inbox, std::vector<int> fds_for_rank, WaitingRank waiting)
      : channel_(std::move(channel)),
        inbox_(std::move(inbox)),
        inherited_fds_(std::move(fds_for_rank)),
        waiting_(waiting) {}

  void Run() {
    while (!told_to_quit_ && !channel_.closed()) {
      Wait(true);
      Reap();
      while (std::optional<Envelope> order = channel_.Receive()) Obey(*order);
      if (has_tree_ && !killing_ && lease_ && Clock::now() >= *lease_) Kill();
    }
    // After kQuit the launcher has already waited for, and named, whatever would not die.
    if (told_to_quit_) return;
    if (has_tree_) Kill();
    for (const Instant give_up_at = Clock::now() + Rules().kill_timeout;
         has_tree_ && Clock::now() < give_up_at;) {
      Wait(false);
      Reap();
    }
    if (has_tree_)
      PrintMessageNow("the launcher has died, and these outlast SIGKILL: " + Join(names_, ", "));
    FinishForLauncher();
  }

 private:
  std::vector<Process> Tree() const { return WithDescendants(OwnChildren(), left_running_); }
  std::vector<Process> FreezeTree() const { return Freeze(OwnChildren, left_running_); }
  bool has_leader() const { return leader_.pid != 0; }

  const std::string& cgroup() const { return run_paths_.at(2); }

  void Wait(bool for_orders) {
    pollfd sources[] = {{.fd = inbox_.fd(), .events = POLLIN},
                        {.fd = channel_.fd(), .events = POLLIN},
                        {.fd = freeze_hold_.get(), .events = POLLIN}};
    std::optional<Duration> timeout;
    if (has_tree_ && lease_) timeout = std::clamp<Duration>(*lease_ - Clock::now(), 0s, 1h);
    // No signal tells that the last lingering process has become a daemon that is left running.
    if (killing_ || (has_tree_ && !has_leader() && left_running_.is_on()))
      timeout = kKillAgainAfter;
    poll(sources, for_orders ? 3 : 1,
         timeout ? static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(*timeout).count())
                 : -1);
    while (inbox_.Take()) {
    }
    if (sources[2].revents != 0) EndFreeze();
  }

  void Reap() {
    const bool has_children = ReapChildren([&](pid_t pid, ExitStatus status) {
      if (pid != leader_.pid) return;
      if (!run_["journal"].boolean().value_or(false) || IsStaticProgram(program_)) Claim({leader_});
      leader_ = {};
      left_running_.leader = 0;
      SendToLauncher(KeeperMessage::kLeaderExited,
                     Json::Object{{"code", status.code},
                                  {"signal", status.signal},
                                  {"at", int64_t{Clock::now().time_since_epoch().count()}}});
    });
    if (!has_tree_) return;
    has_tree_ = has_children && (has_leader() || !HasOnlyDaemons());
    if (has_tree_) {
      if (killing_ && Clock::now() - killed_at_ >= kKillAgainAfter) Kill();
      if (!killing_ && hidden_stop_) StopNewlyFound();
      return;
    }
    SendToLauncher(KeeperMessage::kTreeEmptied,
                   Json::Object{{"ended", int64_t{std::ssize(ended_)}}, {"names", names_}});
    killing_ = false;
    dead_mans_switch_.reset();
    hidden_stop_.reset();
    paused_.clear();
    frozen_.clear();
    ended_.clear();
    names_.clear();
  }

  // A child that has just died is listed too, so those that it passed on are not missed.
  bool HasOnlyDaemons() const {
    ChildFinder finder;
    const std::vector<Process> children = finder.OwnChildren();
    return !children.empty() && !finder.was_blind() &&
           std::ranges::all_of(children, std::cref(left_running_));
  }

  void Obey(Envelope& order) {
    const int signal = Decoded<int>(order.body["signal"]);
    switch (order.type) {
      case KeeperMessage::kAdoptRun:
        run_ = order.body;
        left_running_ = {run_["leave_running"].texts(),
                         static_cast<uint64_t>(run_["tag"].integer().value_or(0))};
        if (!order.fds.empty()) run_paths_ = UnpackWordLists(order.fds[0]).at(0);
        if (order.fds.size() > 1) run_lock_ = std::move(order.fds[1]);
        break;
      case KeeperMessage::kStart:
        Start(order);
        break;
      case KeeperMessage::kSignalTree:
      case KeeperMessage::kSignalLeader:
        Stop(signal, order.type == KeeperMessage::kSignalLeader);
        break;
      case KeeperMessage::kSignalMember:
        if (const auto member = FindMember(order.body)) SignalProcess(*member, signal);
        break;
      case KeeperMessage::kSignalMainThread:
        if (const auto member = FindMember(order.body); member && SignalMainThread(*member, signal))
          Confirm(order);
        break;
      case KeeperMessage::kFreeze:
        BeginFreeze(order);
        break;
      case KeeperMessage::kNotify:
        if (order.body["unless_sent_to_all"].is_null() || !TakePending(signal)) Notify(signal);
        break;
      case KeeperMessage::kKill:
        if (has_tree_) Kill();
        break;
      case KeeperMessage::kPause:
        paused_ = FreezeTree();
        frozen_.clear();  // they now wait for kResume
        break;
      case KeeperMessage::kResume:
        Thaw(std::exchange(paused_, {}));
        break;
      case KeeperMessage::kLease:
        TakeLease(order.body);
        break;
      default:
        told_to_quit_ = true;
    }
  }

  std::optional<ProcessId> FindMember(const Json& body) const {
    for (const Process& process : Tree()) {
      if (process.id.pid == Decoded<int>(body["pid"])) return process.id;
    }
    return std::nullopt;
  }

  static void Confirm(const Envelope& order) {
    if (!order.fds.empty()) send(order.fds[0].get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  }

  void BeginFreeze(Envelope& order) {
    if (order.fds.empty()) return;
    EndFreeze();
    frozen_ = FreezeTree();
    std::erase_if(frozen_,
                  [](const Process& process) { return process.state == 'T'; });  // not by us
    Confirm(order);
    freeze_hold_ = std::move(order.fds[0]);
  }

  void EndFreeze() {
    Thaw(std::exchange(frozen_, {}));
    freeze_hold_.Reset();
  }

  void TakeLease(const Json& body) {
    const std::optional<int64_t> until = body["lease"].integer();
    lease_ = until ? std::optional(Instant(Duration(*until))) : std::nullopt;
  }

  void Start(const Envelope& order) {
    TakeLease(order.body);
    has_tree_ = true;  // a failed start is reaped, and reported empty, like any other
    const Result<ProcessId> leader = SpawnRank(order);
    if (!leader) {
      SendToLauncher(KeeperMessage::kStartFailed, Json::Object{{"errno", leader.error().number}});
      Reap();
      return;
    }
    leader_ = *leader;
    left_running_.leader = leader_.pid;
    if (!left_running_.is_on()) {  // a daemon may have stayed in the rank's group
      if (Result<Pipe> armed = ArmDeadMansSwitch(leader_.pid))
        dead_mans_switch_ = std::move(*armed);
    }
    SendToLauncher(KeeperMessage::kStarted, Json::Object{{"pid", leader_.pid}});
  }

  Result<ProcessId> SpawnRank(const Envelope& order) {
    if (order.fds.size() != 3) return Error{.number = EMFILE};
    const CpuSet cpus = ParseCpuList(order.body["cpus"].text().value_or(""));
    if (const WaitingRank waiting = std::exchange(waiting_, {}); waiting.pid != 0) {
      Contain(waiting.pid, cpus);
      RANKRUN_TRY(
          Channel(Fd(waiting.gate_fd))
              .Send(order.type, {}, {order.fds[0].get(), order.fds[1].get(), order.fds[2].get()}));
      return ProcessId::OfChild(waiting.pid);
    }
    std::vector<std::vector<std::string>> lists = UnpackWordLists(order.fds[0]);
    program_ = lists.at(0).at(0);
    return Spawn({.program = program_,
                  .argv = std::move(lists.at(1)),
                  .environment = std::move(lists.at(2)),
                  .streams = {kInheritStream, order.fds[1].get(), order.fds[2].get()},
                  .passed_fds = inherited_fds_,
                  .dies_with_parent = true,
                  .prepare = [&] { Contain(0, cpus); }});
  }

  // Before the rank runs a line of its own. 0 is the calling process.
  void Contain(pid_t pid, const CpuSet& cpus) const {
    if (!cgroup().empty()) (void)WriteExistingFile(cgroup() + "/cgroup.procs", std::to_string(pid));
    if (!cpus.empty()) BindToCpus(pid, cpus);
    const ProcessTag tag{static_cast<uint64_t>(run_["tag"].integer().value_or(0)),
                         static_cast<uint64_t>(run_["tag_ceiling"].integer().value_or(0))};
    if (tag.value != 0) ApplyProcessTag(pid, tag);
    rlimit files{};
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = run_["open_files"].integer().value_or(static_cast<int64_t>(files.rlim_cur));
    prlimit(pid, RLIMIT_NOFILE, &files, nullptr);
  }

  void Stop(int signal, bool leader_only) {
    if (killing_ || !has_tree_) return;
    const std::vector<Process> frozen = FreezeTree();
    std::vector<Process> recipients = frozen;
    if (leader_only) {
      std::erase_if(recipients,
                    [&](const Process& process) { return process.id.pid != leader_.pid; });
    }
    Note(recipients);
    SignalEach(recipients, signal);
    Thaw(frozen);
    if (std::ranges::any_of(recipients, &Process::hidden) && !leader_only) hidden_stop_ = signal;
  }

  // The hidden children of a hidden process can be found only once they have fallen to the keeper.
  void StopNewlyFound() {
    std::vector<Process> found = OwnChildren();
    std::erase_if(found, [&](const Process& root) {
      return !root.hidden() || std::ranges::count(ended_, root.id.pid, &ProcessId::pid) > 0;
    });
    Note(found);
    SignalEach(found, *hidden_stop_);
  }

  void Notify(int signal) const {
    const std::vector<Process> handlers = TopmostHandlers(Tree(), leader_.pid, signal);
    SignalEach(handlers, signal);
    if (handlers.empty()) SignalProcess(leader_, signal);
  }

  void Kill() {
    killing_ = true;
    const std::vector<Process> frozen = FreezeTree();
    Note(frozen);
    if (!cgroup().empty()) (void)WriteExistingFile(cgroup() + "/cgroup.kill", "1");
    SignalEach(frozen, SIGKILL);
    // This needs no descriptor and no /proc, and an unreaped child's pid cannot be reused.
    left_running_.is_on() ? SignalProcess(leader_, SIGKILL) : SignalGroupOf(leader_, SIGKILL);
    killed_at_ = Clock::now();
  }

  void Claim(const std::vector<ProcessId>& creators) const {
    if (run_lock_)
      ClaimObjectsOf(creators, JournalPath(run_paths_.at(0)), Decoded<int>(run_["rank"]));
  }

  // The last look at processes that are about to be ended.
  void Note(const std::vector<Process>& processes) {
    Claim(WithoutJournal(processes));
    for (const Process& process : processes) {
      if (ended_.insert(process.id).second && names_.size() < kMostEndedNamed) {
        names_.push_back(DescribeProcess(process));
      }
    }
  }

  void SendToLauncher(KeeperMessage type, const Json& body) { (void)channel_.Send(type, body); }

  // The run's lock is free once every keeper has got this far, and one of them then gets it.
  void FinishForLauncher() {
    if (!run_lock_) return;
    run_lock_.Reset();
    const std::string& path = run_paths_.at(0);
    const std::string& report_path = run_paths_.at(1);
    const Instant give_up_at = Clock::now() + 1s;
    for (; Exists(path) && Clock::now() < give_up_at; std::this_thread::sleep_for(2ms)) {
      const std::optional<RunFolder> folder = RunFolder::Claim(path);
      if (!folder) continue;
      const Result<RunRecord> record = ReadRunRecord(path);
      if (!record) return;
      const Cleanup cleanup = FinishRun(*folder, *record, {.patience = 1s});
      if (!report_path.empty()) WriteReportOfKilledLauncher(report_path, cleanup);
      return;
    }
  }

  Channel channel_;
  SignalInbox inbox_;
  std::vector<int> inherited_fds_;
  WaitingRank waiting_;
  Json run_;
  std::vector<std::string> run_paths_;  // its folder, its report and this rank's cgroup
  Fd run_lock_;
  bool told_to_quit_ = false;

  bool has_tree_ = false;
  LeftRunning left_running_;
  ProcessId leader_;
  std::string program_;
  std::optional<Pipe> dead_mans_switch_;
  std::optional<Instant> lease_;
  std::optional<int> hidden_stop_;  // the signal, if a stop met a hidden process
  bool killing_ = false;
  Instant killed_at_;
  std::vector<Process> paused_;
  std::vector<Process> frozen_;  // for a reading
  Fd freeze_hold_;
  std::set<ProcessId> ended_;
  std::vector<std::string> names_;
};

}  // namespace

int RunKeeper(int socket_fd, std::vector<int> fds_for_rank, WaitingRank waiting) {
  // All signals came blocked and stay so: a scheduler that signals every process of the job must
  // not end a keeper before its tree.
  fcntl(socket_fd, F_SETFD, FD_CLOEXEC);
  BecomeSubreaper();
  Result<SignalInbox> inbox = SignalInbox::Open({});
  if (!inbox) return kExitLauncherFailed;
  Keeper(Channel(Fd(socket_fd)), std::move(*inbox), std::move(fds_for_rank), waiting).Run();
  return 0;
}

}  // namespace rankrun
