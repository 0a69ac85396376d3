#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "base/fd.h"
#include "host/memory/memory_pools.h"
#include "host/memory/process_memory.h"
#include "host/process/left_running.h"
#include "host/process/process.h"
#include "supervisor/model/samples.h"

namespace rankrun {

// Measures one rank's tree. An exact reading makes the kernel walk every page, so between those
// it estimates from counters that cost microseconds.
class RankMeter {
 public:
  // What an exact reading must be told of nameless files.
  struct Sharing {
    // Whether the job made this file of /dev/shm. Nothing if that is unknown.
    std::function<std::optional<bool>(const FileKey&)> is_of_job;
    std::function<int(const FileKey&)> other_ranks_holding;
    std::function<bool(const FileKey&)> is_held_outside;  // may be left empty
  };

  struct Scope {
    ProcessId keeper;          // all its children are in, if it is given
    LeftRunning left_running;  // its leader is the rank
    ProcessId root;            // otherwise this process is
    std::set<pid_t> excluded;  // other ranks
  };

  RankMeter(Scope scope, JobStart start) : scope_(std::move(scope)), start_(start) {}

  // Lists the whole tree anew.
  void Walk();
  // Takes a new process in, if its parent is in the tree.
  bool Adopt(const Process& process);
  // Reads the cheap counters. `named_shared` is the size of the IPC objects that the rank made.
  void Poll(const MemoryPool& machine, Bytes named_shared);

  // As of the last Poll or reading.
  MemorySample Sample(Bytes unmeasured) const;
  // False if processes ended meanwhile, since their pages may then have been counted twice, or if
  // there are new ones, whose share of the pages is missing.
  bool ReadExactly(const Sharing& sharing);

  std::vector<Process> Processes() const;
  // One that was hidden before it was first seen, and so cannot be measured.
  const std::optional<Process>& hidden() const { return hidden_; }
  pid_t leader() const { return scope_.left_running.leader; }
  // The rank itself: the leader, or what a wrapper script runs.
  std::optional<Process> MainProcess() const;
  // Otherwise it lies within such a tree.
  bool is_of_keeper() const { return scope_.keeper.pid != 0; }
  bool LeaderIsWell() const;
  // Whether a process was seen dying or gone since the last call.
  bool TakeDeath() { return std::exchange(saw_death_, false); }

 private:
  struct Member {
    Process process;
    // Kept open if possible: rereading is cheaper, and still works once /proc hides the process.
    Fd stat;
    Fd status;
    std::string image;  // tells forks from new programs, where the kernel does not
    ResidentMemory resident;
    Bytes inherited = 0;  // from its parent by fork
    // At the last reading, or when first seen.
    ResidentMemory resident_then;
    uint64_t faults_then = 0;
    Bytes private_then = 0;

    std::optional<Process> Reread() const;
    ResidentMemory ReadResident() const;
  };

  bool Excludes(const Process& process) const {
    return scope_.excluded.contains(process.id.pid) || scope_.left_running(process);
  }
  void Add(const Process& process);
  const Member* ForkedFrom(const Member& member) const;
  bool Refresh(Member& member);
  bool SharesParentsMemory(const Member& member) const;
  const Member* Main() const;
  Bytes SummedAnonymous() const;
  Usage ConfirmedUsage() const;
  Bytes UpperEstimate(const Usage& confirmed) const;
  Bytes CountNameless(const std::map<FileKey, NamelessUse>& mapped, const Sharing& sharing);

  Scope scope_;
  JobStart start_;
  std::map<pid_t, Member> members_;
  std::optional<Process> hidden_;
  bool changed_ = true;
  bool saw_death_ = false;
  Bytes named_shared_ = 0;

  Bytes anonymous_then_ = 0;  // less what has since exited
  Bytes copied_then_ = 0;
  Bytes nameless_then_ = 0;
  Bytes pinned_then_ = 0;  // a part of that
  Bytes lazily_freed_ = 0;
  std::set<FileKey> own_files_;  // the journal forgets in time
  // The machine's figures now, and their lowest since the last reading.
  Bytes machine_held_ = 0;
  Bytes machine_shared_ = 0;
  Bytes least_machine_held_ = INT64_MAX;
  Bytes least_machine_shared_ = INT64_MAX;
};

using RankMeters = std::map<int, RankMeter>;  // by row

}  // namespace rankrun
