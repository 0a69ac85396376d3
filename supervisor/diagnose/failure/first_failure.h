#pragma once

// Which Python under a keeper failed first, by what their agents have told.

#include "supervisor/model/snapshot.h"

namespace rankrun {

FailureFacts FactsFromAgents(const NodeSnapshot& node, const event::RankExited& exited);
// Whether a rank that the command has started may have yet to say why it closed its connections.
bool MayNameCulpritYet(const NodeSnapshot& node, const event::RankExited& exited);

}  // namespace rankrun
