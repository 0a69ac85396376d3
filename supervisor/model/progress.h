#pragma once

// What nodes tell each other of their ranks' progress, and what is found from that.

#include <map>
#include <set>

#include "supervisor/model/python_process.h"
#include "supervisor/model/rank_id.h"

namespace rankrun {

struct HangSample {
  enum class Fate { kRunning, kFinished, kFailed };

  RankStack stack;
  RankId id;
  CollectiveState state;
  // Since its last collective or transfer over TCP; also output, I/O or allocation; also use of a
  // core.
  Duration quiet_for{};
  Duration inactive_for{};
  Duration idle_for{};
  std::optional<Duration> since_heartbeat;
  Fate fate = Fate::kRunning;  // one that only lost a peer counts as running
  bool is_in_debugger = false;
  std::optional<int> gpu;
  std::string dump;  // the file that PyTorch has written in this wait

  bool is_frozen() const { return IsFrozen(stack.problem); }
};
RANKRUN_FIELDS(HangSample, stack, id, state, quiet_for, inactive_for, idle_for, since_heartbeat,
               fate, is_in_debugger, gpu, dump)

// Ranks that are at the same place, or else the rest, which are at several.
struct RanksAlike {
  std::set<int> ranks;
  RankStack stack;  // of the first, with only the frames that name the place
  Collective call;  // what they have in common of it
  Duration waited{};
  bool waits_for_gpu = false;
  std::optional<int> gpu;
  int other_places = 0;
};
RANKRUN_FIELDS(RanksAlike, ranks, stack, call, waited, waits_for_gpu, gpu, other_places)

// Who waits for whom, in a size that does not grow with the job's.
struct Standstill {
  enum class End { kNone, kTimeout, kRankrun };
  // The first three have a culprit.
  enum class Reason {
    kAbsent,
    kHasFinished,
    kGpuIsLate,
    kSomeAreElsewhere,
    kSomeAreUnseen,
    kCircle,
    kDifferentCalls,
    kDifferentSizes,
    kAllHaveIssued,
    kNoGpuHasStarted,
    kAllHaveStarted,
    kNoneWaits
  };

  End end = End::kNone;
  Reason reason = Reason::kAbsent;
  std::vector<RanksAlike> waiting;
  std::vector<RanksAlike> behind;     // in calls that those hold up
  std::vector<RanksAlike> elsewhere;  // the culprits, if there are any
  Duration waited{};
  bool lacks_recorder = false;
  std::string dump;

  bool has_culprit() const { return reason <= Reason::kGpuIsLate; }
};
RANKRUN_FIELDS(Standstill, end, reason, waiting, behind, elsewhere, waited, lacks_recorder, dump)

// The ranks have gone on after a notice of a standstill.
struct StandstillEnded {
  Duration lasted{};
};
RANKRUN_FIELDS(StandstillEnded, lasted)

struct HangTimeout {
  Duration timeout{};
  std::set<int> late_heartbeats;  // empty if it was told from the lack of progress
  bool is_early = false;          // since the wait can never end
  bool is_learnt = false;
};
RANKRUN_FIELDS(HangTimeout, timeout, late_heartbeats, is_early, is_learnt)

// PyTorch's timeout runs on while the job is paused.
struct PauseAndTimeout {
  Duration timeout{};
  std::optional<Duration> paused;  // if it is over
};
RANKRUN_FIELDS(PauseAndTimeout, timeout, paused)

// What the driver has said of a rank's GPU for most of half a minute.
struct GpuClock {
  int gpu = 0;
  int mhz = 0;
  int64_t throttle_reasons = 0;
};
RANKRUN_FIELDS(GpuClock, gpu, mhz, throttle_reasons)

struct PaceSample {
  RankId id;
  std::vector<TimeSpent> slices;  // newest first
  std::vector<LineTime> lines;
  std::vector<double> timings;
  std::optional<GpuClock> clock;
  bool has_loader_workers = false;
};
RANKRUN_FIELDS(PaceSample, id, slices, lines, timings, clock, has_loader_workers)

// By rank, the share of the job's time that the others wait for it.
using Delays = std::map<int, double>;

// A rank that is slower than its peers.
struct Straggler {
  enum class Reason { kUnknown, kLoader, kCores, kOwnCode, kGpu };

  RankId id;
  std::set<int> ranks;  // all that are slow on its host
  bool is_whole_host = false;
  double cost = 0;  // as a share of the job's time
  Duration over{};
  Reason reason = Reason::kUnknown;
  // Of its time and of a usual rank's, the shares that go to the reason.
  double share = 0;
  double usual_share = 0;
  LineTime line;
  std::optional<GpuClock> clock;
  GpuClock usual_clock;
  bool is_timed = false;
};
RANKRUN_FIELDS(Straggler, id, ranks, is_whole_host, cost, over, reason, share, usual_share, line,
               clock, usual_clock, is_timed)

// A share of the time that the job loses, as its first node sees it.
struct TimeLost {
  enum class Reason { kLoader, kCores };

  Reason reason = Reason::kLoader;
  double share = 0;
  Duration over{};
  double cores = 0;
};

// It has raised an exception, and does not exit.
struct StuckExit {
  std::vector<Frame> frames;
  std::string error;  // unless the cause has its traceback
  Duration grace{};
  bool is_ended = false;
  bool is_leaving_group = false;  // and may yet catch its exception
};
RANKRUN_FIELDS(StuckExit, frames, error, grace, is_ended, is_leaving_group)

// It runs on long after its peers.
struct LastRank {
  RankId id;
  Duration alone_for{};
};

// Its ranks may all wait for it, and then none waits for another.
struct StaleLock {
  int rank = 0;
  Frame frame;
};

}  // namespace rankrun
