#include "supervisor/keeper/keeper_pool.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/exit_codes.h"
#include "base/json_fields.h"
#include "base/text.h"
#include "host/gpu/gpu_probe.h"
#include "host/kernel_features.h"
#include "host/process/spawn.h"
#include "signals/tree.h"
#include "supervisor/keeper/keeper.h"

namespace rankrun {
namespace {

event::StartFailed ExecFailure(int rank, const std::string& program, int number) {
  const bool lacks_resources =
      number == EAGAIN || number == ENOMEM || number == EMFILE || number == ENFILE;
  std::string reason = fmt::format("{}: {}", Printable(program), std::strerror(number));
  if (number == ENOENT) reason += "; check its #! line, also for a Windows line ending";
  if (number == ENOEXEC) reason += "; a script needs a #! line";
  if (lacks_resources) reason += "; see ulimit -u and ulimit -n";
  return {rank,
          lacks_resources    ? kExitLauncherFailed
          : number == ENOENT ? kExitNotFound
                             : kExitCannotExecute,
          reason};
}

}  // namespace

KeeperPool::KeeperPool(EventLoop& loop, Options options, Preloader& preloader,
                       std::function<void(Event)> on_event)
    : loop_(loop),
      options_(std::move(options)),
      preloader_(preloader),
      on_event_(std::move(on_event)),
      slots_(options_.ranks),
      all_orphans_are_ours_(getpid() != 1 && OwnChildren().empty()),
      has_subreapers_(KernelHasSubreapers()),
      kill_adopted_again_(loop, [this] { Reap(); }) {
  BecomeSubreaper();
}

KeeperPool::~KeeperPool() {
  Dismiss();
  const Instant give_up_at = Clock::now() + 2s;
  for (const Slot& slot : slots_) {
    // Another program may stop it at any moment.
    while (slot.keeper.pid != 0 && !AwaitChild(slot.keeper, Clock::now() + 5ms) &&
           Clock::now() < give_up_at) {
      SignalProcess(slot.keeper, SIGCONT);
    }
  }
}

Result<ProcessId> KeeperPool::MakeKeeper(int socket_fd, Origin origin) {
  if (origin == Origin::kPreloader) {
    const std::optional<ProcessId> keeper = preloader_.ForkKeeper(socket_fd);
    return keeper ? Result<ProcessId>(*keeper) : Error();
  }
  std::vector<int> fds = options_.fds_for_ranks;
  fds.push_back(socket_fd);
  if (origin == Origin::kFork)
    return ForkHelper(kKeeperRole, fds,
                      [&] { return RunKeeper(socket_fd, options_.fds_for_ranks); });
  SpawnRequest request = HelperRequest(kKeeperRole, socket_fd);
  request.passed_fds = fds;
  return Spawn(request);
}

Status KeeperPool::SpawnKeeper(int rank, Origin origin) {
  RANKRUN_ASSIGN(auto sockets, MakeSocketPair(SOCK_SEQPACKET));
  Channel channel(std::move(sockets.first));
  // Sent ahead, so that the keeper holds the run's lock from its first moment.
  const RunFolder* folder = options_.folder;
  RANKRUN_ASSIGN(const Fd paths,
                 PackWordLists({{folder != nullptr ? folder->path() : "", options_.report_path,
                                 options_.cgroups ? options_.cgroups->GroupOf(rank) : ""}}));
  std::vector<int> fds = {paths.get()};
  if (folder != nullptr) fds.push_back(folder->lock_fd());
  const ProcessTag tag = options_.tag.value_or(ProcessTag());
  RANKRUN_TRY(channel.Send(KeeperMessage::kAdoptRun,
                           Json::Object{{"tag", static_cast<int64_t>(tag.value)},
                                        {"tag_ceiling", static_cast<int64_t>(tag.ceiling)},
                                        {"rank", rank},
                                        {"journal", options_.uses_journal},
                                        {"leave_running", options_.left_running.patterns},
                                        {"open_files", options_.open_files_for_ranks}},
                           fds));

  Slot& slot = slots_[rank];
  RANKRUN_ASSIGN(slot.keeper, MakeKeeper(sockets.second.get(), origin));
  slot.channel = std::make_shared<Channel>(std::move(channel));
  slot.watch =
      std::make_unique<FdWatcher>(loop_, slot.channel->fd(), [this, rank] { Listen(rank); });
  return kOk;
}

void KeeperPool::ForkKeepers() {
  for (int rank = 0; rank < options_.ranks && SpawnKeeper(rank, Origin::kFork);) ++rank;
}

// A process can be given a child only by forking it, so each warm rank comes with a keeper.
void KeeperPool::ReplaceWithWarmKeeper(int rank) {
  Order(rank, KeeperMessage::kQuit);
  slots_[rank].watch.reset();
  slots_[rank] = {};
  (void)SpawnKeeper(rank, Origin::kPreloader);
}

Status KeeperPool::SendStart(int rank, const RankCommand& command, const PerStream<Fd>& streams) {
  Slot& slot = slots_[rank];
  if (slot.keeper.pid == 0) RANKRUN_TRY(SpawnKeeper(rank, Origin::kExec));
  RANKRUN_ASSIGN(const Fd words,
                 PackWordLists({{command.program}, command.argv, ToEntries(command.environment)}));
  RANKRUN_TRY(slot.channel->Send(
      KeeperMessage::kStart, Json::Object{{"cpus", FormatRanges(command.cpus)}, {"lease", lease_}},
      {words.get(), streams.out.get(), streams.err.get()}));
  slot.program = command.program;
  slot.awaits_start = slot.has_tree = true;
  return kOk;
}

void KeeperPool::StartRank(int rank, const RankCommand& command, PerStream<Fd> streams,
                           bool may_be_warm) {
  if (may_be_warm && rank == 0) preloader_.BeginAttempt();
  if (may_be_warm && preloader_.is_warm()) ReplaceWithWarmKeeper(rank);
  if (const Status sent = SendStart(rank, command, streams); !sent) {
    FailToStart(
        {rank, kExitLauncherFailed, sent.error().message + "; see ulimit -u and ulimit -n"});
  }
}

void KeeperPool::FailToStart(event::StartFailed failure) {
  loop_.Post([this, failure = std::move(failure)] {
    on_event_(failure);
    on_event_(event::TreeEmptied{failure.rank});
  });
}

void KeeperPool::Order(int rank, KeeperMessage order, const Json& body) {
  Slot& slot = slots_[rank];
  if (!slot.channel || slot.channel->Send(order, body)) return;
  // A keeper that cannot hear this order is killed, and the launcher takes over.
  if (order == KeeperMessage::kKill) SignalProcess(slot.keeper, SIGKILL);
}

void KeeperPool::OrderAll(KeeperMessage order, const Json& body) {
  for (int rank = 0; rank < options_.ranks; ++rank) Order(rank, order, body);
}

void KeeperPool::SetLease(std::optional<Instant> until) {
  lease_ = until ? Json(int64_t{until->time_since_epoch().count()}) : Json();
  OrderAll(KeeperMessage::kLease, Json::Object{{"lease", lease_}});
}

void KeeperPool::Listen(int rank) {
  Slot& slot = slots_[rank];
  while (slot.channel) {
    const std::optional<Envelope> news = slot.channel->Receive();
    if (!news) {
      if (slot.channel->closed()) slot.watch.reset();  // SIGCHLD will tell the rest
      return;
    }
    const Json& body = news->body;
    if (news->type == KeeperMessage::kStarted) {
      slot.awaits_start = false;
      slot.awaits_exit = true;
      slot.leader = Decoded<int>(body["pid"]);
      on_event_(event::RankStarted{rank, slot.leader});
    } else if (news->type == KeeperMessage::kStartFailed) {
      slot.awaits_start = false;
      on_event_(ExecFailure(rank, slot.program, Decoded<int>(body["errno"])));
    } else if (news->type == KeeperMessage::kLeaderExited) {
      slot.awaits_exit = false;
      on_event_(event::RankExited{rank,
                                  {Decoded<int>(body["code"]), Decoded<int>(body["signal"])},
                                  Instant(Duration(body["at"].integer().value_or(0)))});
    } else {
      slot.has_tree = false;
      ended_.count += Decoded<int>(body["ended"]);
      for (std::string& name : body["names"].texts()) ended_.names.push_back(std::move(name));
      if (has_subreapers_ || std::ranges::any_of(slots_, &Slot::has_tree)) {
        on_event_(event::TreeEmptied{rank});
      } else {  // orphans went to init, and nothing tells which rank's they were
        slot.has_tree = slot.orphaned = true;
        KillAdopted();
      }
    }
  }
}

std::optional<int> KeeperPool::RankKeptBy(pid_t keeper) const {
  const auto slot =
      std::ranges::find(slots_, keeper, [](const Slot& one) { return one.keeper.pid; });
  return keeper == 0 || slot == slots_.end() ? std::nullopt
                                             : std::optional<int>(slot - slots_.begin());
}

void KeeperPool::Reap() {
  std::vector<std::pair<int, ExitStatus>> dead;
  ReapChildren(
      [&](pid_t pid, ExitStatus status) {
        if (const auto rank = RankKeptBy(pid)) dead.emplace_back(*rank, status);
        options_.on_other_exit(pid, status);
      },
      [&](pid_t pid) {  // a stopped keeper would obey nothing
        if (const auto rank = RankKeptBy(pid)) SignalProcess(slots_[*rank].keeper, SIGCONT);
      });
  for (const auto& [rank, status] : dead) slots_[rank].keeper = {};
  for (const auto& [rank, status] : dead) OnKeeperDied(rank, status);
  if (std::ranges::any_of(slots_, &Slot::orphaned)) KillAdopted();
}

void KeeperPool::OnKeeperDied(int rank, ExitStatus status) {
  Listen(rank);
  Slot& slot = slots_[rank];
  slot.watch.reset();
  slot.channel.reset();
  slot.orphaned = slot.has_tree;
  if (!slot.awaits_start && !slot.awaits_exit) return;
  slot.awaits_start = slot.awaits_exit = false;
  on_event_(
      event::RankExited{rank, {.signal = SIGKILL}, Clock::now(), {.dead_keeper = {{status}}}});
}

std::vector<Process> KeeperPool::AdoptedRoots() const {
  ChildFinder finder;
  return AdoptedRoots(finder);
}

std::vector<Process> KeeperPool::AdoptedRoots(ChildFinder& finder) const {
  std::vector<Process> roots = finder.OwnChildren();
  std::erase_if(roots, [&](const Process& child) {
    if (child.id.pid == preloader_.pid() || RankKeptBy(child.id.pid) ||
        options_.left_running(child) || options_.is_helper(child.id.pid))
      return true;
    if (options_.tag && HasProcessTag(child.id.pid, options_.tag->value)) return false;
    return !all_orphans_are_ours_ || GpuProbe::IsProbe(child.id.pid);
  });
  if (has_subreapers_ || !options_.tag || getpid() == 1) return roots;
  for (Process& process : TaggedProcesses(options_.tag->value)) {
    if (process.parent == 1 && !options_.left_running(process)) roots.push_back(std::move(process));
  }
  return roots;
}

void KeeperPool::KillAdoptedTrees() {
  for (const Process& process : KillTree([this] { return AdoptedRoots(); }, options_.left_running))
    killed_adopted_.insert(process.id);
}

EndedProcesses KeeperPool::TakeEnded() {
  ended_.count += std::ssize(std::exchange(killed_adopted_, {}));
  return std::exchange(ended_, {});
}

void KeeperPool::KillAdopted() {
  options_.free_descriptors();
  // Zombies count as well: one may have passed a child on to us after the list was read.
  if (ChildFinder finder; !AdoptedRoots(finder).empty() || finder.was_blind()) {
    KillAdoptedTrees();
    kill_adopted_again_.SetAfter(50ms);
    return;
  }
  for (int rank = 0; rank < options_.ranks; ++rank) {
    if (!std::exchange(slots_[rank].orphaned, false)) continue;
    slots_[rank].has_tree = false;
    on_event_(event::TreeEmptied{rank});
  }
}

std::vector<Process> KeeperPool::ProcessesOf(int rank) const {
  const Slot& slot = slots_[rank];
  if (!slot.has_tree) return {};
  LeftRunning left_running = options_.left_running;
  left_running.leader = slot.leader;
  std::vector<Process> tree =
      WithDescendants(slot.orphaned ? AdoptedRoots() : ChildrenOf(slot.keeper), left_running);
  std::erase_if(tree, [](const Process& process) { return process.dead(); });
  return tree;
}

}  // namespace rankrun
