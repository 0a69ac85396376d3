#pragma once

// The plan's parts as launchers send them. These names, and the order of enumerators, are protocol.

#include "base/json_fields.h"
#include "supervisor/policy/plan.h"

namespace rankrun {

RANKRUN_FIELDS(Detail, label, text)
RANKRUN_FIELDS(Cause, kind, exit_code, rank, local_rank, host, pid, what, after, details, traceback,
               retry_is_futile, blames_peer)
RANKRUN_FIELDS(Location, address, reached, outward, hosts)
RANKRUN_FIELDS(NodeInfo, host, role, ranks, node_rank, min_nodes, max_nodes, given_address,
               location, preflight)
RANKRUN_FIELDS(Seat, node_rank, nodes, first_rank, world_size, first_role_rank, role_size)
RANKRUN_FIELDS(Ledger, rounds, attempts, restarts, recycles, reforms, quick_failures,
               early_recycles, futile_recycles)
RANKRUN_FIELDS(Recycle, cause, climbed_steeply)
RANKRUN_FIELDS(Interruption, signal, cause, into_attempt)
RANKRUN_FIELDS(NodeState, info, ledger, leaving, passed_preflight, xids, round, done, succeeded,
               none_saved, lasted, failure, recycle, obstacle, store_round, store_port, store_error)
RANKRUN_FIELDS(Findings, failure, recycle, interruption, departure, failure_came_first, newcomer)
RANKRUN_FIELDS(Interlude, round, kind, cause, note)
RANKRUN_FIELDS(Verdict, exit_code, cause, error)
RANKRUN_FIELDS(Plan, phase, ledger, max_restarts, is_preflight, is_finishing, master_address,
               master_host, master_port, findings, interlude, expected_nodes, waiting, verdict)
RANKRUN_FIELDS(Standing, host, seat, is_spare, has_left, refusal)

}  // namespace rankrun
