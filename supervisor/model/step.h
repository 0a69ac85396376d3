#pragma once

// The one way out of diagnosis: what a diagnoser has found, and what it needs next.

#include "supervisor/model/snapshot.h"

namespace rankrun {

struct LoaderRenewed {
  int rank = 0;
  Bytes freed = 0;
  std::optional<GrowthCause> grows;  // the census may have come after the notice
};

struct JobSaved {};

// The job was told to stop while its ranks waited.
struct StoppedInStandstill {
  std::vector<RankStack> stacks;
  Cause cause;
};

struct OutlastedCheckpointSignal {
  std::vector<RankStack> stacks;
  bool is_command = false;
};

// Events go to the policy. From RenewalAnswer on, each is one message, with a Describe in
// report/wording/.
using Finding =
    OneOf<event::Trouble, event::HelpersAtWork, event::SavesChanged, Notice, LoaderRenewed,
          JobSaved, StoppedInStandstill, StandstillEnded, RenewalAnswer, VramUnenforced, BusyGpu,
          Xid, NoCheckpointHandler, NotResumed, Overwrite, UnkeptSave, OutlastedCheckpointSignal,
          LastRank, TimeLost, StaleLock, PauseAndTimeout, GroupProblem, MissingRanks>;

namespace request {
struct AskNodes {
  Survey question;
  Duration patience{};
};
struct TakeCensus {
  int64_t python = 0;
  int number = 0;
};
struct RenewWorker {
  int64_t python = 0;
  Bytes least_growth = 0;
  Bytes room = 0;  // by which it may grow while its successor starts
};
// What these held before has had a whole successor.
struct DropOldSaves {
  std::vector<std::string> paths;
};
struct SampleGpus {
  Duration after{};
};
}  // namespace request

// A Bulletin goes to all nodes, this one included. An OwnPort is to be served.
using Request =
    OneOf<Inspection, Writers, Bulletin, OwnPort, request::AskNodes, request::TakeCensus,
          request::RenewWorker, request::SampleGpus, request::DropOldSaves>;

struct Step {
  std::vector<Finding> findings;
  std::vector<Request> requests;
  Instant next_at = Instant::max();

  // Whether `when` has come. If not, the next step is due by then.
  bool Reached(Instant when, Instant now) {
    if (now < when) next_at = std::min(next_at, when);
    return now >= when;
  }
  void Ask(Survey::Topic topic, Duration patience, bool is_ending = false) {
    requests.emplace_back(request::AskNodes{{topic, is_ending}, patience});
  }
};

}  // namespace rankrun
