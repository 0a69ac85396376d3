#pragma once

#include <string>
#include <vector>

#include "launcher/options/settings.h"
#include "supervisor/model/job_spec.h"

namespace rankrun {

struct ResolvedJob {
  JobSpec spec;
  std::vector<Given> derived;  // what rankrun worked out, for --dry-run
  std::vector<std::string> warnings;
};

// Checks the settings against each other and this machine. An error has Error::number set if it
// is about a program that cannot be run; all others are errors of usage.
Result<ResolvedJob> Resolve(const Settings& settings);

}  // namespace rankrun
