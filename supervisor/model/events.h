#pragma once

// What the policy hears, and what it can ask for. Ranks are slots.

#include <variant>

#include "supervisor/model/plan.h"

namespace rankrun {

namespace event {

struct RankStarted {
  int rank;
  pid_t pid;
};
struct StartFailed {
  int rank;
  int exit_code;
  std::string reason;
};
struct RankExited {
  int rank = 0;
  ExitStatus status;
  Instant at;
  FailureFacts facts;
};
// No process of the rank is left.
struct TreeEmptied {
  int rank;
};
struct StopRequested {
  int signal;
};
// The job stood still for this long, which counts against no deadline.
struct Resumed {
  Duration paused;
};
struct CleanupFinished {
  std::string obstacle;  // why another attempt must not start, if so
  std::vector<Xid> xids;
  std::vector<GpuSeat> gpus;
  int64_t steps = 0;
  bool was_slow = false;  // this node has slowed the job, by no fault of the code
  bool has_saved_on_error = false;
};
struct Ordered {
  Order order;
};
struct BlockageCleared {};
struct DeadlineReached {};
// Something is wrong, and the attempt cannot go on as it is.
struct Trouble {
  // With kForbid, the attempt is about to do harm, and waits to be stopped.
  enum class Remedy { kKillRank, kRecycle, kEndAttempt, kForbid };

  Remedy remedy = Remedy::kEndAttempt;
  Cause cause;                    // with kEndAttempt, its rank may be on any node
  std::vector<RankStack> stacks;  // to be shown first
};
RANKRUN_FIELDS(Trouble, cause)  // another node can only end the attempt

// All ranks have exited 0, and these processes of theirs are still writing or sending.
struct HelpersAtWork {
  std::vector<std::string> names;
};

struct SavesChanged {
  Saves saves;
  SaveProgress progress;
  // While the attempt is being stopped.
  bool waits_for_save = false;  // on any node
  bool may_stop = false;        // no node saves, and none can begin to
  bool is_replacing = false;    // on any node
  bool operator==(const SavesChanged&) const = default;
};

// This node has reached the rendezvous, and nothing that it posted before was heard.
struct Joined {
  Location location;
};
struct PlanUpdated {
  Plan plan;
  NodeStatus status;
};
// No more plan updates will come.
struct Disconnected {
  std::string why;
  std::string coordinator_host;  // if it is the coordinator that has gone, and with it the job
};
struct RendezvousFailed {
  std::string message;
};
struct StoreReady {
  int port = 0;
  std::string error;
};

}  // namespace event

using Event =
    std::variant<event::RankStarted, event::StartFailed, event::RankExited, event::TreeEmptied,
                 event::StopRequested, event::Resumed, event::CleanupFinished,
                 event::DeadlineReached, event::Trouble, event::HelpersAtWork, event::SavesChanged,
                 event::Joined, event::PlanUpdated, event::Disconnected, event::RendezvousFailed,
                 event::StoreReady, event::Ordered, event::BlockageCleared>;

enum class Recipients { kTree, kLeader, kHandlers };

// What happened to what one keeper started, in one attempt.
struct RankHistory {
  RankId id;
  std::optional<event::StartFailed> start_failure;
  std::optional<event::RankExited> end;
  std::optional<Cause> kill_cause;
  std::optional<Instant> first_signalled_at;
  std::set<int> signals_sent;
  bool tree_empty = false;

  bool running() const { return !end && !start_failure; }
};

namespace action {

struct Post {
  NodeState state;
};
struct Rejoin {
  Cause cause;
};
// Answered by StoreReady.
struct PrepareStore {
  std::string address;
};
struct StartAttempt {
  int round;
  int number;
  int restarts;
  int max_restarts;
  Placement placement;
  std::string master_address;
  int master_port;
  bool is_preflight;
  bool starts_cold;
  Lessons lessons;
  Saves saves;
  std::vector<GpuSeat> gpus;  // if they differ from those that rankrun was given
};
// Answered by BlockageCleared, unless an attempt starts first.
struct AwaitClearance {
  Blockage blockage;
};
struct Signal {
  int rank;
  int signal;
  Recipients recipients;
  bool operator==(const Signal&) const = default;
};
struct Kill {
  int rank;
};
struct PrintMessage {
  std::string message;
};
struct PrintNotice {
  Cause cause;
};
// Every tree is empty or given up on. Answered by CleanupFinished.
struct CleanUp {};
struct Announce {
  Restart restart;
};
struct Exit {};

}  // namespace action

using Action =
    std::variant<action::StartAttempt, action::Signal, action::Kill, action::PrintMessage,
                 action::PrintNotice, action::CleanUp, action::Announce, action::Exit, action::Post,
                 action::Rejoin, action::PrepareStore, action::AwaitClearance>;
using Actions = std::vector<Action>;

}  // namespace rankrun
