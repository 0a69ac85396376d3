#pragma once

#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "supervisor/policy/events.h"

namespace rankrun {

// What happened to one rank in one attempt.
struct RankHistory {
  pid_t pid = 0;
  std::optional<event::StartFailed> start_failure;
  std::optional<event::RankExited> end;
  std::optional<Cause> kill_cause;
  std::optional<Instant> first_signalled_at;
  std::set<int> signals_sent;
  bool tree_empty = false;

  bool running() const { return !end && !start_failure; }
};

// Whether its last exception is that of a collective that has timed out.
bool IsCollectiveTimeout(std::string_view traceback);
// Whether it says only that another rank went away, or did not come.
bool BlamesPeer(const Evidence& evidence);
// Whether its last exception is that a worker went away while it was handing over a batch. That
// does not name the worker.
bool LostWorkerMidBatch(std::string_view traceback);
// As a shell, a DataLoader or multiprocessing does after a SIGKILL.
bool SaysHelperWasKilled(const event::RankExited& exited);

// The first failure that was neither rankrun's doing nor, if there is a choice, a peer's.
std::optional<Cause> FindRootCause(const std::vector<RankHistory>& ranks, Instant started_at);
std::optional<Cause> FindFirstFinished(const std::vector<RankHistory>& ranks, Instant started_at);
// If `failure` is only that of a rank which lost `finished`, the latter is the cause.
Cause BlameEarlyExit(const Cause& failure, const Cause& finished);

}  // namespace rankrun
