#include "launcher/slurm/job_record.h"

#include "base/text.h"
#include "host/process/command.h"

namespace rankrun {

namespace {

// A variable that srun takes for a flag, and the field that the job has if it asked for that.
struct Request {
  const char* variable;
  const char* field;
  bool counts_gpus = false;
};

constexpr Request kRequests[] = {{"SLURM_MEM_PER_NODE", "MinMemoryNode"},
                                 {"SLURM_MEM_PER_CPU", "MinMemoryCPU"},
                                 {"SLURM_MEM_PER_GPU", "MemPerTres"},
                                 {"SLURM_CPUS_PER_GPU", "CpusPerTres"},
                                 {"SLURM_TRES_PER_TASK", "TresPerTask"},
                                 {"SLURM_TRES_BIND", "TresBind"},
                                 {"SLURM_GPUS", "TresPerJob", true},
                                 {"SLURM_GPUS_PER_NODE", "TresPerNode", true},
                                 {"SLURM_GPUS_PER_SOCKET", "TresPerSocket", true},
                                 {"SLURM_GPUS_PER_TASK", "TresPerTask", true}};

// It is 1 where it is left out.
int CountAtEnd(std::string_view entry) {
  return ToNumber<uint16_t>(entry.substr(entry.find_last_of(":=") + 1)).value_or(1);
}

int GpusAmongResources(std::string_view resources) {
  int gpus = 0;
  for (std::string_view entry : Split(resources, ',')) {
    if (entry.starts_with("gres")) entry.remove_prefix(std::min<size_t>(5, entry.size()));
    if (entry.substr(0, entry.find_first_of(":=")) == "gpu") gpus += CountAtEnd(entry);
  }
  return gpus;
}

int GpusInFlag(std::string_view value) {
  int gpus = 0;
  for (const std::string_view entry : Split(value, ','))
    gpus += entry.empty() ? 0 : CountAtEnd(entry);
  return gpus;
}

}  // namespace

JobRecord ParseJobRecord(std::string_view text, const std::string& job_id) {
  JobRecord job;
  bool is_ours = false;  // the id of an array's last task shows all of its tasks
  for (const std::string_view line : Split(text, '\n')) {
    if (line.starts_with("JobId=")) is_ours = line.starts_with("JobId=" + job_id + " ");
    // The job's name ends the first line, and may hold anything.
    for (const std::string_view field : Words(line.substr(0, line.find("JobName=")))) {
      const size_t equals = field.find('=');
      if (is_ours && equals != std::string_view::npos)
        job.emplace(field.substr(0, equals), field.substr(equals + 1));
    }
  }
  return job;
}

std::optional<JobRecord> AskSlurmAboutJob(const Environment& environment) {
  const std::optional<std::string> id = LookupNonEmpty(environment, "SLURM_JOB_ID");
  if (!id) return std::nullopt;
  JobRecord job = ParseJobRecord(
      OutputOf({"scontrol", "show", "job", *id}, environment, 1min).value_or(""), *id);
  return job.empty() ? std::nullopt : std::optional(std::move(job));
}

std::vector<std::string> InheritedRequests(const Environment& environment, const JobRecord& job) {
  std::vector<std::string> inherited;
  for (const auto& [variable, field, counts_gpus] : kRequests) {
    const std::optional<std::string> value = Lookup(environment, variable);
    const std::string asked = Lookup(job, field).value_or("0");
    if (value && (counts_gpus ? GpusInFlag(*value) != GpusAmongResources(asked) : asked == "0"))
      inherited.emplace_back(variable);
  }
  return inherited;
}

int GpusPerTask(const Environment& environment) {
  // From 23.11, the second stands for the first.
  const std::optional<std::string> flag = LookupNonEmpty(environment, "SLURM_GPUS_PER_TASK");
  return flag ? GpusInFlag(*flag)
              : GpusAmongResources(Lookup(environment, "SLURM_TRES_PER_TASK").value_or(""));
}

}  // namespace rankrun
