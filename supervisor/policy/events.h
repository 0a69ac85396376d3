#pragma once

// What the policy hears, and what it can ask for. Ranks are local ranks.

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "signals/reaper.h"
#include "supervisor/policy/plan.h"
#include "supervisor/policy/python_process.h"

namespace rankrun {

struct FinishedRank {
  InnerRank rank;
  Instant left_at;
};

struct InnerFailure {
  InnerRank rank;
  std::optional<ExitStatus> status;
  std::optional<FinishedRank> finished_peer;  // the first that had come to its end
};

struct CrashedLoader {
  int index = 0;
  pid_t pid = 0;
  std::string dump;
};

// What is known about a rank's end besides its status.
struct Evidence {
  std::string traceback;
  std::optional<Instant> raised_at;  // of the exception or sys.exit that it seems to have left by
  bool was_doomed = false;  // its own first process did not catch it, so it failed whatever we did
  std::optional<int> exit_code;   // that this exception or call leads to
  std::vector<Detail> details;    // replace the general advice
  std::optional<CauseKind> kind;  // with `what`, where more is known than the status tells
  std::string what;
  bool waited_for_peers = false;      // in a preflight, or for a group that did not form
  int64_t process = 0;                // the number of the Python that the traceback is from
  std::optional<InnerFailure> inner;  // if that is a rank which the command started
  std::optional<FailedWrite> write;
  std::optional<DeadLoader> dead_loader;
  std::optional<CrashedLoader> crashed_loader;
  std::optional<Instant> left_at;  // its process group, if it exited 0
  bool died_warm = false;  // it was forked with the imports of --preload auto, and had not trained
};

struct LeakForecast {
  bool of_vram = false;
  Bytes limit = 0;
  Duration time_to_limit{};
};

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
  int rank;
  ExitStatus status;
  Instant at;
  Evidence evidence;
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
  std::vector<std::string> xids;
};
struct DeadlineReached {};
// The cause's rank must be killed now.
struct KillRequested {
  Cause cause;
};
using RecycleRequested = Recycle;
// Something to tell the user, that changes nothing.
struct Noticed {
  Cause cause;
  std::optional<LeakForecast> forecast;
};
// The cause's rank may be on any node.
struct Hung {
  Cause cause;
  std::optional<Instant> began_at;
  bool explains_victims = false;  // so it counts even if their deaths have begun the stop
};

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
// The attempt is about to do harm, and waits to be stopped.
struct Forbidden {
  Cause cause;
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
                 event::DeadlineReached, event::KillRequested, event::RecycleRequested,
                 event::Noticed, event::Hung, event::HelpersAtWork, event::SavesChanged,
                 event::Forbidden, event::Joined, event::PlanUpdated, event::Disconnected,
                 event::RendezvousFailed, event::StoreReady>;

enum class Recipients { kTree, kLeader, kHandlers };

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
struct Say {
  std::string message;
};
struct PrintNotice {
  Cause cause;
  std::optional<LeakForecast> forecast;
};
// Every tree is empty or given up on. Answered by CleanupFinished.
struct CleanUp {};
struct Announce {
  Restart restart;
};
struct Exit {};

}  // namespace action

using Action = std::variant<action::StartAttempt, action::Signal, action::Kill, action::Say,
                            action::PrintNotice, action::CleanUp, action::Announce, action::Exit,
                            action::Post, action::Rejoin, action::PrepareStore>;
using Actions = std::vector<Action>;

template <typename... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};
template <typename... Handlers>
Overloaded(Handlers...) -> Overloaded<Handlers...>;

}  // namespace rankrun
