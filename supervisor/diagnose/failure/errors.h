#pragma once

// What the text of a rank's last exception says.

#include "supervisor/model/group.h"

namespace rankrun {

// That a collective has timed out.
bool IsCollectiveTimeout(std::string_view traceback);
// Only that another rank went away, or did not come.
bool IsLossOfPeer(std::string_view traceback);
// For an error in init_process_group: that it is one of waiting or connecting.
bool IsFailureToMeet(std::string_view traceback);
std::optional<UnreachablePeer> FindUnreachablePeer(std::string_view traceback);
// That a worker went away while it was handing over a batch. That does not name the worker.
bool LostWorkerMidBatch(std::string_view traceback);
bool NamesWorker(std::string_view traceback, int64_t pid);

}  // namespace rankrun
