#pragma once

// What a job's nodes and its coordinator tell each other. Each says how things stand rather than
// what has changed, so a message that is skipped or repeated does no harm, and any node can take
// over as the coordinator from the last plan. A change to any of it needs a new kProtocolVersion.

#include "rendezvous/membership.h"
#include "supervisor/model/cause.h"
#include "supervisor/model/recovery.h"

namespace rankrun {

RANKRUN_FIELDS(Location, address, reached, outward, hosts)
RANKRUN_FIELDS(NodeInfo, host, role, ranks, node_rank, min_nodes, max_nodes, given_address,
               location, preflight, slurm_name)
RANKRUN_FIELDS(Placement, node_rank, nodes, first_rank, world_size, first_role_rank, role_size)

// The job's counts.
struct Counters {
  int rounds = 0;  // line-ups that were called; one that fell apart at once made no attempt
  int attempts = 0;
  int restarts = 0;
  int recycles = 0;
  int reforms = 0;
  int hangs = 0;  // that --hang-timeout has ended by the clock
  // In a row.
  int quick_failures = 0;
  int early_recycles = 0;
  int futile_recycles = 0;
  bool starts_cold = false;  // since a warm attempt died before it trained
  Lessons lessons;

  int restarts_spent() const { return restarts - lessons.forgiven; }
  bool operator==(const Counters&) const = default;
};
RANKRUN_FIELDS(Counters, rounds, attempts, restarts, recycles, reforms, quick_failures,
               early_recycles, futile_recycles, starts_cold, hangs, lessons)

// A launcher's being told to stop.
struct Interruption {
  int signal = 0;
  Cause cause;
  Duration into_attempt{};

  bool operator==(const Interruption&) const = default;
};
RANKRUN_FIELDS(Interruption, signal, cause, into_attempt)

struct NodeState {
  NodeInfo info;
  Counters counters;  // as last heard
  std::optional<Interruption> leaving;
  bool passed_preflight = false;
  std::optional<Order> order;
  std::string exclusion;  // as last heard, for when it joins again

  // Of the last round in which it had a placement.
  int round = 0;
  bool done = true;  // none of its ranks runs, and it has cleaned up
  bool succeeded = false;
  bool none_saved = false;  // every rank died of the checkpoint signal
  Duration lasted{};
  std::optional<Cause> failure;
  std::optional<Cause> first_finished;  // a rank that exited 0, which others may then have lost
  std::optional<Cause> recycle;
  std::string obstacle;  // why it must not start another attempt
  std::vector<Xid> xids;
  Saves saves;
  SaveProgress save_progress;
  bool died_warm = false;  // its failure came before training, in a rank of --preload auto
  int64_t steps = 0;
  bool has_saved_on_error = false;
  bool was_slow = false;
  Fitness fitness;
  int cleared_round = 0;  // the last whose blockage is over

  // From node 0.
  int store_round = 0;
  int store_port = 0;
  std::string store_error;

  bool operator==(const NodeState&) const = default;
};
RANKRUN_FIELDS(NodeState, info, counters, leaving, passed_preflight, xids, round, done, succeeded,
               none_saved, lasted, failure, first_finished, recycle, obstacle, store_round,
               store_port, store_error, saves, save_progress, died_warm, order, exclusion, steps,
               has_saved_on_error, was_slow, fitness, cleared_round)

// What is known of why a round ends.
struct Findings {
  std::optional<Cause> failure;
  std::optional<Cause> recycle;
  std::optional<Interruption> interruption;  // of a node that the job cannot do without
  std::optional<Cause> departure;            // of a node that was lost, or that it can do without
  bool failure_came_first = false;           // before the departure
  std::string newcomer;
  bool is_restart_due = false;  // though nothing is wrong

  bool operator==(const Findings&) const = default;
};
RANKRUN_FIELDS(Findings, failure, recycle, interruption, departure, failure_came_first, newcomer,
               is_restart_due)

// Why a round is followed by another.
struct Restart {
  enum class Kind { kRestart, kRecycle, kReform, kPreflightPassed, kColdRetry, kOrdered };

  int round = 0;
  Kind kind = Kind::kRestart;
  std::optional<Cause> cause;
  std::string note;
  std::optional<Blockage> blockage;

  bool operator==(const Restart&) const = default;
};
RANKRUN_FIELDS(Restart, round, kind, cause, note, blockage)

// How the job ended.
struct Verdict {
  int exit_code = 0;
  std::optional<Cause> cause;
  std::string error;  // why rankrun could not run it
  bool needs_other_nodes = false;

  bool operator==(const Verdict&) const = default;
};
RANKRUN_FIELDS(Verdict, exit_code, cause, error, needs_other_nodes)

struct Plan {
  enum class Phase { kGathering, kPreparing, kRunning, kCheckpointing, kStopping, kOver };

  Phase phase = Phase::kGathering;
  Counters counters;
  int max_restarts = 0;
  bool is_unattended = false;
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

  // What outlasts its rounds and its coordinators.
  Plan Lasting() const {
    return {.counters = counters, .max_restarts = max_restarts, .is_unattended = is_unattended};
  }
  bool operator==(const Plan&) const = default;
};
RANKRUN_FIELDS(Plan, phase, counters, max_restarts, is_unattended, is_preflight, is_finishing,
               master_address, master_host, master_port, findings, restart, expected_nodes, waiting,
               verdict, saves, save_progress)

// What the coordinator has decided about one node.
struct NodeStatus {
  std::string host;
  std::optional<Placement> placement;  // in the latest round
  bool is_spare = false;
  bool has_left = false;  // nothing more is expected of it
  std::string refusal;
  std::string exclusion;  // why it runs no rank again. It stays, since it may host the rendezvous
  int strikes = 0;
  // One node notifies and requeues for all. The deputy does if the job dies with that node.
  bool speaks_for_job = false;
  bool is_deputy = false;

  bool operator==(const NodeStatus&) const = default;
};
RANKRUN_FIELDS(NodeStatus, host, placement, is_spare, has_left, refusal, exclusion, strikes,
               speaks_for_job, is_deputy)

using NodeStatuses = std::map<NodeId, NodeStatus>;

}  // namespace rankrun
