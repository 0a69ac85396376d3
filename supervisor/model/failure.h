#pragma once

// What is known of a rank that has failed, and what explains it.

#include "supervisor/model/gpu.h"
#include "supervisor/model/group.h"

namespace rankrun {

struct FinishedRank {
  RankId id;
  Instant left_at;  // its process group
};

struct CrashedLoader {
  int index = 0;
  pid_t pid = 0;
  std::string fault;
  std::vector<Frame> frames;
};
RANKRUN_FIELDS(CrashedLoader, index, pid, fault, frames)

// One of PyTorch's watchdog timers.
struct ExpiredTimer {
  pid_t pid = 0;
  int signal = 0;
  std::string scope;
};
RANKRUN_FIELDS(ExpiredTimer, pid, signal, scope)

struct DeadKeeper {
  ExitStatus status;
};
RANKRUN_FIELDS(DeadKeeper, status)

// /dev/shm at its fullest in the last few seconds, since a rank's death frees much of it.
struct ShmUse {
  Bytes size = 0;
  Bytes free = 0;
  bool ran_out = false;
};
RANKRUN_FIELDS(ShmUse, size, free, ran_out)

// All that has been seen of the end of what a keeper started.
struct FailureFacts {
  std::string traceback;
  std::optional<Instant> raised_at;  // of the exception or sys.exit that it seems to have left by
  bool was_doomed = false;  // its own first process did not catch it, so it failed whatever we did
  std::optional<int> exit_code;  // that this exception or call leads to
  // The rank that failed first, which a command may have started, and its status if that is known.
  RankId id;
  std::optional<ExitStatus> status;
  int shell_code = 0;                 // of what the keeper started
  bool was_ended_by_rankrun = false;  // on its way out
  bool was_forming_group = false;
  bool waited_for_peers = false;  // in a preflight
  bool has_peers_on_other_nodes = false;
  bool is_disk_stuck = false;  // that with its logs
  bool died_warm = false;  // it was forked with the imports of --preload auto, and had not trained
  std::optional<FinishedRank> finished;  // the first there that had come to its end
  std::optional<FailedWrite> write;
  std::optional<DeadLoader> dead_loader;
  std::optional<CrashedLoader> crashed_loader;
  std::optional<DeadKeeper> dead_keeper;
  std::optional<ExpiredTimer> timer;
  std::optional<ShmUse> shm;
  std::optional<OomKill> oom_kill;
  std::optional<CudaOomScene> gpu;
  std::optional<GroupProblem> group;
};

// How it ended.
struct Ending {
  enum class Kind { kExited, kSignalled, kRaised, kCrashed, kVanished };

  Kind kind = Kind::kExited;
  ExitStatus status;
};
RANKRUN_FIELDS(Ending, kind, status)

// Nothing more is known than what this signal usually means.
struct BareSignal {
  int signal = 0;
};
RANKRUN_FIELDS(BareSignal, signal)

// A loader worker went away while it was handing over a batch.
struct LostBatch {};

struct LostPeer {
  // The script may have stores that no peer serves.
  enum class Kind { kNeverMet, kTimedOut, kConnection, kStore };

  Kind kind = Kind::kConnection;
};
RANKRUN_FIELDS(LostPeer, kind)

// It exited 0, and this rank then lost its connection.
struct EarlyExit {
  int victim = 0;
  std::string place;
  Ending ending;
};
RANKRUN_FIELDS(EarlyExit, victim, place, ending)

struct UnreadTraceback {};

struct NotStarted {
  std::string reason;  // in the system's words
};
RANKRUN_FIELDS(NotStarted, reason)

struct SlowPreflight {
  Duration timeout{};
  bool waits_for_peers = false;
};
RANKRUN_FIELDS(SlowPreflight, timeout, waits_for_peers)

struct FailedPreflight {};

}  // namespace rankrun
