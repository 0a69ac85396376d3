#include "supervisor/model/python_process.h"

namespace rankrun {

bool HasOwnVariables(const PythonProcess& process) {
  return process.variables != process.inherited &&
         (process.variables.rank || process.variables.local_rank);
}

bool HasGroup(const PythonProcess& process) {
  return process.group.joins > 0 && process.group.world_size > 1;
}

bool MayBeRank(const PythonProcess& process) {
  return !process.loader_index && !process.is_loader_shell &&
         (HasOwnVariables(process) || process.spawn_index || HasGroup(process));
}

std::vector<int64_t> LoadersOf(const PythonProcesses& processes, int64_t rank) {
  std::vector<int64_t> loaders;
  for (const auto& [number, process] : processes) {
    if (!process.loader_index || process.ended_at || process.is_leaving) continue;
    // A fork server may stand between them.
    auto above = processes.find(process.parent);
    while (above != processes.end() && above->first != rank && !MayBeRank(above->second))
      above = processes.find(above->second.parent);
    if (above != processes.end() && above->first == rank) loaders.push_back(number);
  }
  return loaders;
}

std::optional<Instant> FailedAt(const PythonProcess& process, bool has_victims) {
  if (process.status && process.status->ok()) return std::nullopt;
  const std::optional<PythonFailure>& failure = process.failure;
  const bool is_stopped = !process.status || process.status->signal == SIGTERM;
  if (failure && failure->is_unwinding && is_stopped &&
      (has_victims || process.group.stage != GroupState::Stage::kLeft))
    return failure->at;
  const bool left_by_it =
      failure && !failure->is_unwinding &&
      (failure->is_uncaught ||
       (process.ended_at && *process.ended_at - failure->at < kFailureIsStaleAfter));
  if (left_by_it) return failure->at;
  // A forked process leaves without its exit handlers even when all is well.
  const bool vanished = !process.has_finished && (!process.is_forked || has_victims);
  return process.status || !process.crash.empty() || vanished ? process.ended_at : std::nullopt;
}

}  // namespace rankrun
