#pragma once

// The plan's parts as launchers send them. These names and numbers are protocol.

#include <array>

#include "base/json_fields.h"
#include "supervisor/policy/plan.h"

namespace rankrun {

constexpr auto CodesOf(CauseKind /*unused*/) {
  using enum CauseKind;
  return std::to_array<std::pair<CauseKind, int>>({{kExit, 0},
                                                   {kSignal, 1},
                                                   {kOom, 2},
                                                   {kRssBudget, 3},
                                                   {kVramBudget, 4},
                                                   {kNodeMemory, 5},
                                                   {kInterrupted, 6},
                                                   {kNodeLost, 7},
                                                   {kHang, 8},
                                                   {kStraggler, 9},
                                                   {kNotResumed, 10}});
}

constexpr auto CodesOf(Restart::Kind /*unused*/) {
  using enum Restart::Kind;
  return std::to_array<std::pair<Restart::Kind, int>>(
      {{kRestart, 0}, {kRecycle, 1}, {kReform, 2}, {kPreflightPassed, 3}, {kColdRetry, 4}});
}

constexpr auto CodesOf(Resumption /*unused*/) {
  using enum Resumption;
  return std::to_array<std::pair<Resumption, int>>(
      {{kNone, 0}, {kFromLast, 1}, {kFromOtherKind, 2}, {kBehind, 3}});
}

constexpr auto CodesOf(Plan::Phase /*unused*/) {
  using enum Plan::Phase;
  return std::to_array<std::pair<Plan::Phase, int>>({{kGathering, 0},
                                                     {kPreparing, 1},
                                                     {kRunning, 2},
                                                     {kCheckpointing, 3},
                                                     {kStopping, 4},
                                                     {kOver, 5}});
}

RANKRUN_FIELDS(Detail, label, text)
RANKRUN_FIELDS(Cause, kind, exit_code, rank, local_rank, host, pid, what, after, details, traceback,
               retry_is_futile, blames_peer, lost_connection, inner_local_rank)
RANKRUN_FIELDS(Location, address, reached, outward, hosts)
RANKRUN_FIELDS(NodeInfo, host, role, ranks, node_rank, min_nodes, max_nodes, given_address,
               location, preflight)
RANKRUN_FIELDS(Placement, node_rank, nodes, first_rank, world_size, first_role_rank, role_size)
RANKRUN_FIELDS(Counters, rounds, attempts, restarts, recycles, reforms, quick_failures,
               early_recycles, futile_recycles, starts_cold)
RANKRUN_FIELDS(Recycle, cause, climbed_steeply, follows_save)
RANKRUN_FIELDS(Saves, count, name, main_file, bytes, known_after, torn, is_short, unsure,
               has_overwritten)
RANKRUN_FIELDS(SaveProgress, saving, holds_stop, is_replacing, begun, is_gate_closed, parts,
               resumption, lost_save)
RANKRUN_FIELDS(Interruption, signal, cause, into_attempt)
RANKRUN_FIELDS(NodeState, info, (counters, "ledger"), leaving, passed_preflight, xids, round, done,
               succeeded, none_saved, lasted, failure, first_finished, recycle, obstacle,
               store_round, store_port, store_error, saves, save_progress, died_warm)
RANKRUN_FIELDS(Findings, failure, recycle, interruption, departure, failure_came_first, newcomer)
RANKRUN_FIELDS(Restart, round, kind, cause, note)
RANKRUN_FIELDS(Verdict, exit_code, cause, error)
RANKRUN_FIELDS(Plan, phase, (counters, "ledger"), max_restarts, is_preflight, is_finishing,
               master_address, master_host, master_port, findings, (restart, "interlude"),
               expected_nodes, waiting, verdict, saves, save_progress)
RANKRUN_FIELDS(NodeStatus, host, (placement, "seat"), is_spare, has_left, refusal)

}  // namespace rankrun
