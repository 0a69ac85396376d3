#pragma once

// What nodes tell each other of their ranks' progress, and what is found from that.

#include <map>
#include <set>

#include "supervisor/model/python_process.h"
#include "supervisor/model/rank_id.h"

namespace rankrun {

struct HangSample {
  enum class Fate { kRunning, kFinished, kTimedOut, kFailed };

  RankStack stack;
  RankId id;
  Duration still_for{};  // since its last output, I/O, allocation, collective or burst of CPU
  bool busy = false;
  std::vector<int64_t> active_links;  // TCP connections, but for the store
  std::optional<Duration> since_heartbeat;
  std::optional<CollectiveState> collectives;  // if its agent counts them
  bool works = false;                          // it has moved about in PyTorch lately
  Fate fate = Fate::kRunning;                  // one that only lost a peer counts as running

  bool is_frozen() const { return IsFrozen(stack.problem); }
  bool keeps_gil() const { return stack.problem == StackProblem::kNoAnswer; }
};
RANKRUN_FIELDS(HangSample, stack, id, still_for, busy, active_links, since_heartbeat, collectives,
               works, fate)

// Ranks that are at the same place, or else the rest, which are at several.
struct RanksAlike {
  std::set<int> ranks;
  RankStack stack;  // of the first, with only the frames that name the place
  Collective call;  // what they have in common of it
  Duration waited{};
  int other_places = 0;
};
RANKRUN_FIELDS(RanksAlike, ranks, stack, call, waited, other_places)

// Who waits for whom, in a size that does not grow with the job's.
struct Standstill {
  enum class End { kNone, kTimeout, kAbort, kRankrun };
  // Why no rank is named, if none is.
  enum class Reason {
    kCulprit,
    kCulpritHasFinished,
    kSomeAreElsewhere,
    kUnmatchedTransfers,
    kDifferentCalls,
    kDifferentSizes,
    kNoneIsMissing
  };

  End end = End::kNone;
  Reason reason = Reason::kCulprit;
  std::vector<RanksAlike> waiting;
  std::vector<RanksAlike> elsewhere;  // the culprits, if there are any
  Duration waited{};

  bool has_culprit() const { return reason <= Reason::kCulpritHasFinished; }
};
RANKRUN_FIELDS(Standstill, end, reason, waiting, elsewhere, waited)

// The ranks have gone on after a notice of a standstill.
struct StandstillEnded {
  Duration lasted{};
};
RANKRUN_FIELDS(StandstillEnded, lasted)

struct HangTimeout {
  Duration timeout{};
  std::set<int> late_heartbeats;  // empty if it was told from the lack of progress
};
RANKRUN_FIELDS(HangTimeout, timeout, late_heartbeats)

// The likeliest culprit of a hang in which no rank waits in a collective.
struct Suspect {
  // What sets it apart, if anything does.
  enum class Sign {
    kFrozen,
    kOnlyRank,
    kSameStacks,
    kRarestStack,
    kNoneInCollective,
    kPeersSpin,
    kPeersWait,
    kWaitsElsewhere
  };

  HangSample sample;
  Sign sign = Sign::kSameStacks;
};
RANKRUN_FIELDS(Suspect, sample, sign)

struct PaceSample {
  RankId id;
  std::vector<TimeSpent> slices;  // newest first
  std::vector<LineTime> lines;
  int64_t throttle_reasons = 0;  // NVML's, that have held for most of that time
};
RANKRUN_FIELDS(PaceSample, id, slices, lines, throttle_reasons)

// By rank, the share of the job's time that the others wait for it.
using Delays = std::map<int, double>;

// A rank that is slower than its peers.
struct Straggler {
  enum class Reason { kUnknown, kLoader, kCores, kThrottled, kOwnCode };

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
  int64_t throttle_reasons = 0;
};
RANKRUN_FIELDS(Straggler, id, ranks, is_whole_host, cost, over, reason, share, usual_share, line,
               throttle_reasons)

// It has raised an exception, and does not exit.
struct StuckExit {
  std::vector<Frame> frames;
  std::string error;  // unless the cause has its traceback
  Duration grace{};
  bool is_ended = false;
};
RANKRUN_FIELDS(StuckExit, frames, error, grace, is_ended)

// It runs on long after its peers.
struct LastRank {
  RankId id;
  Duration alone_for{};
};

}  // namespace rankrun
