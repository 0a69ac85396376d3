#pragma once

// Which Python under a keeper failed first, by what their agents have told.

#include "supervisor/model/last_words.h"
#include "supervisor/model/snapshot.h"

namespace rankrun {

// `said` is what the keeper's processes have written to stderr.
FailureFacts FactsFromAgents(const NodeSnapshot& node, const event::RankExited& exited,
                             const StderrLines& said);
// For one whose rank has exited 0. Empty if it had none.
std::string ErrorBeforeFinishing(const PythonProcess& process, const StderrLines& said,
                                 Instant now);
// Whether a rank that the command has started may have yet to say why it closed its connections.
bool MayNameCulpritYet(const NodeSnapshot& node, const FailureFacts& facts);
// For how long after a rank's exception it is worth waiting to see whether its peers raise it too.
Duration TimeForPeersToFail(const NodeSnapshot& node, const FailureFacts& facts);

}  // namespace rankrun
