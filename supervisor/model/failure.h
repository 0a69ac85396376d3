#pragma once

// What is known of a rank that has failed, and what explains it.

#include "supervisor/model/gpu.h"
#include "supervisor/model/group.h"
#include "supervisor/model/known_failures.h"
#include "supervisor/model/traceback.h"

namespace rankrun {

struct FinishedRank {
  RankId id;
  Instant left_at;    // its process group
  std::string error;  // that it had just before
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

// The other ranks that have failed.
struct Fellows {
  std::string error;      // without its numbers, to compare with other nodes'
  std::set<int> alike;    // that have that error, with the first
  std::set<int> victims;  // of any rank
  int world_size = 0;     // 0 if it is not known
};
RANKRUN_FIELDS(Fellows, error, alike, victims, world_size)

// A file or folder that a rank could not make, as it was there.
struct ExistingFile {
  std::string path;
  Duration age{};  // at that moment
  bool is_of_attempt = false;
};
RANKRUN_FIELDS(ExistingFile, path, age, is_of_attempt)

// All that has been seen of the end of what a keeper started, or of a rank in a log.
struct FailureFacts {
  std::string traceback;   // or the stack of a crash, or the end of a stderr that was redirected
  std::string last_words;  // on stderr, that its end has followed from
  std::optional<Instant> raised_at;  // of the exception or sys.exit that it seems to have left by
  bool was_doomed = false;  // its own first process did not catch it, so it failed whatever we did
  std::optional<int> exit_code;  // that this exception or call leads to
  // The rank that failed first, which a command may have started, and its status if that is known.
  RankId id;
  std::optional<ExitStatus> status;

  int shell_code = 0;  // of what the keeper started
  int world_size = 0;
  bool is_from_log = false;
  bool has_stderr_as_traceback = false;
  bool crashed_after_exception = false;
  bool may_be_caught = false;         // its exception was on its way out when it left its group
  bool was_ended_by_rankrun = false;  // on its way out
  bool was_forming_group = false;
  bool waited_for_peers = false;  // in a preflight
  bool has_peers_on_other_nodes = false;
  bool blocks_launches = false;  // it has CUDA_LAUNCH_BLOCKING=1
  bool is_disk_stuck = false;    // that with its logs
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
  std::optional<RanksGpu> own_gpu;
  std::optional<GpuLayout> gpu_layout;
  std::optional<SharedFile> shared_file;
  std::string existing_path;
  std::optional<ExistingFile> existing;
  std::vector<std::string> last_lines;  // on stderr, whatever they are about
  std::optional<Fellows> fellows;  // among the ranks that a command has started, or those of a log

  bool has_exception() const {
    return !traceback.empty() && !traceback.starts_with(kCrashMark) && !has_stderr_as_traceback;
  }
  const std::string& error_text() const { return has_exception() ? traceback : last_words; }
};

// How it ended.
struct Ending {
  enum class Kind { kExited, kSignalled, kRaised, kCrashed, kVanished };

  Kind kind = Kind::kExited;
  ExitStatus status;
  bool may_be_caught = false;  // we stopped it while its exception was on its way out
  int command_signal = 0;      // another, by which the command that started this rank then ended
};
RANKRUN_FIELDS(Ending, kind, status, may_be_caught, command_signal)

// Nothing more is known than what this signal usually means.
struct BareSignal {
  int signal = 0;
  bool is_from_log = false;
};
RANKRUN_FIELDS(BareSignal, signal, is_from_log)

// Its error has this row among the known failures.
struct Recognised {
  std::string name;
  std::string line;                    // unless the traceback ends in it
  std::string noticed_at;              // the user's line, for a fault of a kernel
  bool is_explained_by_facts = false;  // which say more than the row can
  bool blocks_launches = false;        // so that is where the kernel was launched
};
RANKRUN_FIELDS(Recognised, name, line, noticed_at, is_explained_by_facts, blocks_launches)

// Those that no row fits.
struct LastWords {
  std::vector<std::string> lines;
};
RANKRUN_FIELDS(LastWords, lines)

// It exited 0, and this rank then lost its connection.
struct EarlyExit {
  int victim = 0;
  std::string place;
  Ending ending;
  std::string error;  // its own
};
RANKRUN_FIELDS(EarlyExit, victim, place, ending, error)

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
