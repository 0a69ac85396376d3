#pragma once

#include "launcher/options/settings.h"
#include "supervisor/model/job_spec.h"

namespace rankrun {

// Works out the run id, how the nodes meet, and where the ranks' store is.
Status ResolveNodes(const Settings& settings, JobSpec& spec, std::vector<std::string>& warnings);

}  // namespace rankrun
