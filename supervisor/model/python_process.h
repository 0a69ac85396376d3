#pragma once

// What the agents tell of the job's Python processes.

#include <map>
#include <set>

#include "signals/reaper.h"
#include "supervisor/model/census.h"
#include "supervisor/model/pace.h"

namespace rankrun {

// A write that failed, as the process saw its file system at that moment.
struct FailedWrite {
  enum class Error { kUnknown, kFull, kQuota };

  Error error = Error::kUnknown;
  std::string path;  // empty if no file could be told
  std::string mount;
  Bytes free = 0;
  Bytes size = 0;
  bool has_no_inodes = false;

  bool looks_full() const { return !path.empty() && (free < kMiB || has_no_inodes); }
};
RANKRUN_FIELDS(FailedWrite, error, path, mount, free, size, has_no_inodes)
RANKRUN_FIELDS(ExitStatus, code, signal)

struct DeadLoader {
  pid_t pid = 0;
  ExitStatus status;
};
RANKRUN_FIELDS(DeadLoader, pid, status)

// One that a dataset had open when its loader's workers were forked.
struct SharedFile {
  std::string path;
  int workers = 0;
};
RANKRUN_FIELDS(SharedFile, path, workers)

// An exception or a call of sys.exit.
struct PythonFailure {
  Instant at;
  bool is_uncaught = false;  // whereas SystemExit can be caught
  int exit_code = 1;
  std::string traceback;
  std::optional<FailedWrite> write;
  std::optional<DeadLoader> dead_loader;  // that the exception is about
  std::optional<SharedFile> shared_file;
  std::string existing_path;  // of a FileExistsError
  bool is_unwinding = false;  // it has called destroy_process_group since, and may yet catch this
};

// How far a process has got in init_process_group.
struct GroupState {
  enum class Stage { kNotBegun, kDialling, kConnecting, kJoined, kLeft };

  Stage stage = Stage::kNotBegun;
  Instant since;
  int joins = 0;  // that it has begun
  std::optional<int> rank;
  int world_size = 0;
  std::string address;  // of its store, or the URL of one that has no port
  int port = 0;
  bool expects_server = false;  // it leaves the store to a launcher, even as rank 0
  // Of that address, as this node sees it once an inspection has looked it up.
  bool is_looked_up = false;
  bool address_is_known = true;
  bool address_is_own = true;
  bool address_is_loopback = false;

  bool is_forming() const { return stage == Stage::kDialling || stage == Stage::kConnecting; }
};
RANKRUN_FIELDS(GroupState, stage, joins, rank, world_size, address, port, expects_server,
               address_is_known, address_is_own, address_is_loopback)

struct RankVariables {
  std::optional<int> rank;
  std::optional<int> local_rank;
  bool operator==(const RankVariables&) const = default;
};

// How far the Pythons under one keeper have got.
struct Startup {
  bool uses_torch = false;
  std::optional<Instant> first_batch_at;
  std::optional<Instant> first_backward_at;
  bool has_saved_on_error = false;  // while it handled an exception
  pid_t top_python = 0;             // the latest that no other Python has started

  std::optional<Instant> steps_began_at() const {
    return std::max(first_batch_at, first_backward_at);
  }
  bool operator==(const Startup&) const = default;
};

struct PythonProcess {
  int64_t number = 0;  // in the order of their starts
  pid_t pid = 0;
  int slot = 0;        // the local rank of the keeper that it is under
  int64_t parent = 0;  // the number of the nearest Python above it; 0 if there is none
  bool is_forked = false;
  RankVariables inherited;
  RankVariables variables;
  std::optional<int> spawn_index;  // under torch.multiprocessing.spawn
  std::optional<int> loader_index;
  int64_t loader_pid = 0;      // as its DataLoader knows it, which may be its shell's
  bool is_persistent = false;  // as a loader worker, from one epoch to the next
  bool is_iterable = false;    // its dataset
  bool is_renewable = false;
  bool is_leaving = false;       // it has been renewed, and waits until its batches are fetched
  bool is_loader_shell = false;  // what a DataLoader takes for a worker that can be renewed
  bool has_steps = false;        // it has iterated a DataLoader, or run a backward pass
  Census census;                 // the latest whole one
  std::optional<int> gpu;  // on which PyTorch holds most, as its CUDA_VISIBLE_DEVICES numbers them
  std::string visible_gpus;

  PaceLog pace;
  std::set<int> cpus;               // that it may use, as of its first tally
  std::optional<TallyLog> tallies;  // once it has joined a group with peers
  PythonStack stack;                // as it was last asked for
  Instant stack_at;
  std::optional<Instant> stack_asked_at;  // and not told yet
  int64_t awaited_by = 0;                 // as a loader worker, the rank that waits for its batch
  std::map<int64_t, PythonStack> awaited_loaders;  // kept here, since they may be gone when needed
  GroupState group;
  std::optional<PythonFailure> failure;
  std::string crash;               // faulthandler's dump
  bool has_debugger = false;       // it has made one, at some time
  bool has_finished = false;       // it has run its exit handlers
  std::optional<Instant> left_at;  // when it destroyed its group, or else finished
  std::optional<Instant> ended_at;
  std::optional<ExitStatus> status;  // if it could be read before its parent took it
};

using PythonProcesses = std::map<int64_t, PythonProcess>;

// Whether its variables, mp.spawn or a process group have given it a rank.
bool MayBeRank(const PythonProcess& process);
bool HasOwnVariables(const PythonProcess& process);
bool HasGroup(const PythonProcess& process);
// The living loader workers of the process with that number.
std::vector<int64_t> LoadersOf(const PythonProcesses& processes, int64_t rank);
// When it failed, if it has. A forked one that has merely gone counts only if it `has_victims`.
std::optional<Instant> FailedAt(const PythonProcess& process, bool has_victims);

// A script can carry on after one of its Pythons has failed.
inline constexpr Duration kFailureIsStaleAfter = 60s;

}  // namespace rankrun
