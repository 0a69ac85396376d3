#pragma once

#include "launcher/options/settings.h"
#include "supervisor/supervisor.h"

namespace rankrun {

Status CheckRequeue(const Settings& settings);

// Under --requeue, on node 0: puts the batch job back in the queue if its ranks were warned, and
// then saved and exited.
void RequeueIfDue(const Settings& settings, const RunResult& result);

}  // namespace rankrun
