#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "host/environment.h"

namespace rankrun {

// The controller's word on this job. Slurm never clears a variable that a job was submitted with,
// so only this tells the job's own from those of a job or step that submitted it.

// The fields of `scontrol show job`.
using JobRecord = Environment;

JobRecord ParseJobRecord(std::string_view text, const std::string& job_id);
// Nothing outside a job, or where scontrol is missing or does not answer.
std::optional<JobRecord> AskSlurmAboutJob(const Environment& environment);

// The variables that ask for memory or GPUs in a way that the job did not.
std::vector<std::string> InheritedRequests(const Environment& environment, const JobRecord& job);

// What --gpus-per-task was, in any version's spelling. 0 without it.
int GpusPerTask(const Environment& environment);

}  // namespace rankrun
