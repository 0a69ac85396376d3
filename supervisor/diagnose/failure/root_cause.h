#pragma once

// Which of an attempt's failures on one node came first.

#include "supervisor/model/events.h"

namespace rankrun {

// The first failure that was neither rankrun's doing nor, if there is a choice, a peer's.
std::optional<Cause> FindRootCause(const std::vector<RankHistory>& ranks, Instant started_at);
// A rank that was stuck on its way out, or kept its peers waiting there, is explained by the
// exception that it had raised, once it has ended.
Cause WithOwnError(const Cause& stuck, const std::vector<RankHistory>& ranks, Instant started_at);
std::optional<Cause> FindFirstFinished(const std::vector<RankHistory>& ranks, Instant started_at);
// If `failure` is only that of a rank which lost `finished`, the latter is the cause.
Cause BlameEarlyExit(const Cause& failure, const Cause& finished);

}  // namespace rankrun
