#pragma once

// Which other ranks have failed as the first did, and which were only its victims.

#include "supervisor/model/cause.h"

namespace rankrun {

// The same for the ranks that have failed alike. Empty if it has left no error.
std::string ErrorWithoutNumbers(const FailureFacts& facts);
// `failures` may have the first too.
Fellows FellowsOf(const FailureFacts& first, const std::vector<const FailureFacts*>& failures);
// Adds those of another node's failure.
void AddFellows(const Cause& elsewhere, Cause& cause);

}  // namespace rankrun
