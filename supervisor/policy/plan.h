#pragma once

// What a job's nodes and its coordinator tell each other. Each says how things stand rather than
// what has changed, so a message that is skipped or repeated does no harm, and any node can take
// over as the coordinator from the last plan.

#include <map>
#include <optional>
#include <string>

#include "rendezvous/membership.h"
#include "supervisor/policy/cause.h"

namespace rankrun {

// The job's counts.
struct Counters {
  int rounds = 0;  // line-ups that were called; one that fell apart at once made no attempt
  int attempts = 0;
  int restarts = 0;
  int recycles = 0;
  int reforms = 0;
  // In a row.
  int quick_failures = 0;
  int early_recycles = 0;
  int futile_recycles = 0;
  bool starts_cold = false;  // since a warm attempt died before it trained

  bool operator==(const Counters&) const = default;
};

struct Recycle {
  Cause cause;
  bool climbed_steeply = false;
  bool follows_save = false;  // so the ranks need no checkpoint signal

  bool operator==(const Recycle&) const = default;
};

// What has happened under --checkpoint-dir: on one node in one round, or in the whole job.
struct Saves {
  int count = 0;
  // Of the last whole save.
  std::string name;
  std::string main_file;
  Bytes bytes = 0;
  Duration known_after{};  // its last write
  // Of a later one that was cut off.
  std::vector<std::string> torn;
  bool is_short = false;  // its files were closed, but are fewer or smaller than before
  std::string unsure;     // nothing shows that it is whole, or that it is not
  bool has_overwritten = false;

  bool operator==(const Saves&) const = default;
};

// Which of the run's saves an attempt has read. The job's is the greatest of its nodes'.
enum class Resumption { kNone, kFromLast, kFromOtherKind, kBehind };

// How saving stands in this round: on one node, or in the whole job.
struct SaveProgress {
  std::string saving;  // a file of a save that is not whole yet
  bool holds_stop = false;
  bool is_replacing = false;  // that save has taken the last one's place, and is getting further
  int begun = 0;  // in a stop: saves since the job's last whole one. A node that lags may catch up
  bool is_gate_closed = false;  // a stop is under way, and no new save begins
  // The job's is the sum of its nodes' counts. A node's is the last such that it has trained after.
  int parts = 0;
  Resumption resumption = Resumption::kNone;
  int lost_save = 0;  // at the end: the job's count at a save that the node has since removed

  bool operator==(const SaveProgress&) const = default;
};

// A launcher's being told to stop.
struct Interruption {
  int signal = 0;
  Cause cause;
  Duration into_attempt{};

  bool operator==(const Interruption&) const = default;
};

struct NodeState {
  NodeInfo info;
  Counters counters;  // as last heard
  std::optional<Interruption> leaving;
  bool passed_preflight = false;

  // Of the last round in which it had a placement.
  int round = 0;
  bool done = true;  // none of its ranks runs, and it has cleaned up
  bool succeeded = false;
  bool none_saved = false;  // every rank died of the checkpoint signal
  Duration lasted{};
  std::optional<Cause> failure;
  std::optional<Cause> first_finished;  // a rank that exited 0, which others may then have lost
  std::optional<Recycle> recycle;
  std::string obstacle;  // why it must not start another attempt
  std::vector<std::string> xids;
  Saves saves;
  SaveProgress save_progress;
  bool died_warm = false;  // its failure came before training, in a rank of --preload auto

  // From node 0.
  int store_round = 0;
  int store_port = 0;
  std::string store_error;

  bool operator==(const NodeState&) const = default;
};

// What is known of why a round ends.
struct Findings {
  std::optional<Cause> failure;
  std::optional<Recycle> recycle;
  std::optional<Interruption> interruption;  // of a node that the job cannot do without
  std::optional<Cause> departure;            // of a node that was lost, or that it can do without
  bool failure_came_first = false;           // before the departure
  std::string newcomer;

  bool operator==(const Findings&) const = default;
};

// Why a round is followed by another.
struct Restart {
  enum class Kind { kRestart, kRecycle, kReform, kPreflightPassed, kColdRetry };

  int round = 0;
  Kind kind = Kind::kRestart;
  std::optional<Cause> cause;
  std::string note;

  bool operator==(const Restart&) const = default;
};

// How the job ended.
struct Verdict {
  int exit_code = 0;
  std::optional<Cause> cause;
  std::string error;  // why rankrun could not run it

  bool operator==(const Verdict&) const = default;
};

struct Plan {
  enum class Phase { kGathering, kPreparing, kRunning, kCheckpointing, kStopping, kOver };

  Phase phase = Phase::kGathering;
  Counters counters;
  int max_restarts = 0;
  bool is_preflight = false;  // this round checks the nodes, and is no attempt
  bool is_finishing = false;  // some node's ranks have all exited 0
  std::string master_address;
  std::string master_host;  // node 0's name, unless it was given its address
  int master_port = 0;
  Findings findings;
  std::optional<Restart> restart;   // the latest
  int expected_nodes = kMostNodes;  // so many make a last call needless
  std::string waiting;              // who is missing, once that is worth saying
  Verdict verdict;
  Saves saves;
  SaveProgress save_progress;

  bool operator==(const Plan&) const = default;
};

// What the coordinator has decided about one node.
struct NodeStatus {
  std::string host;
  std::optional<Placement> placement;  // in the latest round
  bool is_spare = false;
  bool has_left = false;  // nothing more is expected of it
  std::string refusal;

  bool operator==(const NodeStatus&) const = default;
};

using NodeStatuses = std::map<NodeId, NodeStatus>;

}  // namespace rankrun
