#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/console.h"
#include "base/event_loop.h"
#include "host/memory/rank_cgroups.h"
#include "host/process/left_running.h"
#include "host/process/process.h"
#include "host/process/process_tag.h"
#include "host/run_folder.h"
#include "supervisor/keeper/channel.h"
#include "supervisor/keeper/keeper_handle.h"
#include "supervisor/keeper/preloader.h"
#include "supervisor/keeper/rank_command.h"
#include "supervisor/model/events.h"

namespace rankrun {

// Processes that rankrun had to end, rather than those that left by themselves.
struct EndedProcesses {
  int64_t count = 0;
  std::vector<std::string> names;  // of the first few
};

// The launcher's side of its keepers, one per local rank. A keeper serves every attempt, unless
// ranks start warm. If one dies, its tree falls to the launcher, which kills it; the next attempt
// gets a new keeper.
class KeeperPool {
 public:
  struct Options {
    int ranks = 0;
    const RunFolder* folder = nullptr;
    std::optional<ProcessTag> tag;
    std::optional<RankCgroups> cgroups;
    LeftRunning left_running;
    bool uses_journal = false;
    std::string report_path;
    std::vector<int> fds_for_ranks;
    int64_t open_files_for_ranks = 0;
    std::function<void()> free_descriptors;  // before the launcher has to walk a tree itself
    // The launcher has other children, which are none of the job's.
    std::function<bool(pid_t)> is_helper;
    std::function<void(pid_t, ExitStatus)> on_other_exit;
  };

  // For each StartRank, `on_event` hears RankStarted and RankExited, or StartFailed, and then
  // TreeEmptied. It is never called from inside a method of this class but Reap.
  KeeperPool(EventLoop& loop, Options options, Preloader& preloader,
             std::function<void(Event)> on_event);
  ~KeeperPool();

  // Before any thread is started. A keeper that fails is tried again by StartRank.
  void ForkKeepers();
  void StartRank(int rank, const RankCommand& command, PerStream<Fd> streams, bool may_be_warm);
  // Tells the keepers to exit. The pool's end waits for that.
  void Dismiss() { OrderAll(KeeperMessage::kQuit); }
  // Reports a start that failed before it got here, in the same way as one that fails later.
  void FailToStart(event::StartFailed failure);
  void Order(int rank, KeeperMessage order, const Json& body = {});
  void OrderAll(KeeperMessage order, const Json& body = {});
  // Keepers kill their trees at this instant, unless they are given a later one.
  void SetLease(std::optional<Instant> until);

  // Call on SIGCHLD.
  void Reap();
  // The rank's processes at this moment, parents first.
  std::vector<Process> ProcessesOf(int rank) const;

  KeeperHandle KeeperOf(int rank) const {
    return {slots_.at(rank).keeper, slots_.at(rank).channel};
  }
  // Since the last call.
  EndedProcesses TakeEnded();
  // Kills the processes of the job that have fallen to the launcher.
  void KillAdoptedTrees();

 private:
  struct Slot {
    ProcessId keeper;
    pid_t leader = 0;
    std::shared_ptr<Channel> channel;
    std::unique_ptr<FdWatcher> watch;
    std::string program;
    bool awaits_start = false;
    bool awaits_exit = false;
    bool has_tree = false;
    bool orphaned = false;
  };

  enum class Origin { kFork, kExec, kPreloader };

  Status SpawnKeeper(int rank, Origin origin);
  Result<ProcessId> MakeKeeper(int socket_fd, Origin origin);
  void ReplaceWithWarmKeeper(int rank);
  Status SendStart(int rank, const RankCommand& command, const PerStream<Fd>& streams);
  void Listen(int rank);
  void OnKeeperDied(int rank, ExitStatus status);
  std::vector<Process> AdoptedRoots() const;
  std::vector<Process> AdoptedRoots(ChildFinder& finder) const;
  std::optional<int> RankKeptBy(pid_t keeper) const;
  void KillAdopted();

  EventLoop& loop_;
  Options options_;
  Preloader& preloader_;
  std::function<void(Event)> on_event_;
  std::vector<Slot> slots_;
  // Not so for PID 1, or after `helper & exec rankrun`.
  bool all_orphans_are_ours_;
  bool has_subreapers_;
  Timer kill_adopted_again_;
  EndedProcesses ended_;                // by keepers
  std::set<ProcessId> killed_adopted_;  // one that is slow to die is found again
  Json lease_;
};

}  // namespace rankrun
