#pragma once

// What `rankrun profile` prints. Pure.

#include "supervisor/model/profile.h"
#include "supervisor/status/job_status.h"

namespace rankrun {

struct JobProfile {
  JobStatus job;
  Duration watched{};
  std::vector<RankProfile> ranks;
  std::set<int> silent_ranks;
  Breakdown breakdown;
};

std::string FormatProfile(const JobProfile& profile);
Json ProfileJson(const JobProfile& profile);
// In the file format of speedscope, with a profile for each rank and one for its workers.
Json SpeedscopeJson(const JobProfile& profile);

}  // namespace rankrun
