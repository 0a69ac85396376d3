#include "launcher/slurm/step.h"

#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "base/files.h"
#include "base/text.h"
#include "host/process/command.h"
#include "host/process/process.h"
#include "launcher/slurm/job_record.h"
#include "launcher/slurm/node_list.h"

namespace rankrun {
namespace {

// Ids from here on are the batch script's, salloc's shell's and ssh sessions'.
constexpr uint32_t kFirstSpecialStep = 0xfffffff0;
// Below the ports that the kernel hands out, and those of torchrun's defaults.
constexpr int kFirstPort = 15000;
constexpr int kPorts = 14000;
constexpr Duration kDefaultKillWait = 30s;

template <typename Number = int>
std::optional<Number> NumberIn(const Environment& environment, std::string_view name) {
  return ToNumber<Number>(Lookup(environment, name).value_or(""));
}

int CountGpus(const Environment& environment) {
  const int on_node = NumberIn(environment, "SLURM_GPUS_ON_NODE").value_or(0);
  if (on_node <= 0 && !LookupNonEmpty(environment, "SLURM_STEP_GPUS")) return 0;
  for (const char* name : {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "SLURM_STEP_GPUS"}) {
    if (const auto list = Lookup(environment, name)) {
      return list->empty() || list == "NoDevFiles" ? 0 : static_cast<int>(Split(*list, ',').size());
    }
  }
  return on_node;
}

int PortOf(const Environment& environment, uint32_t job, uint32_t step) {
  const std::string reserved = Lookup(environment, "SLURM_STEP_RESV_PORTS").value_or("");
  const auto first = ToNumber<uint16_t>(reserved.substr(0, reserved.find_first_of("-,")));
  // The factor keeps the steps of jobs with nearby ids apart.
  return first.value_or(kFirstPort + (uint64_t{job} * 101 + step) % kPorts);
}

std::optional<Duration> KillWaitIn(const std::string& path, int depth) {
  std::optional<Duration> found;
  const std::string text = ReadFile(path, 16 * kMiB).value_or("");
  for (const std::string_view line : Split(text, '\n')) {
    const std::vector<std::string_view> words = Words(line.substr(0, line.find('#')));
    if (words.size() == 2 && ToLower(words[0]) == "include" && depth < 3) {
      const std::string other =
          (words[1].starts_with('/') ? "" : ParentOf(path) + "/") + std::string(words[1]);
      if (const auto included = KillWaitIn(other, depth + 1)) found = included;
    } else if (!words.empty() && ToLower(words[0]).starts_with("killwait")) {
      const std::string_view value = words.back().substr(words.back().find('=') + 1);
      if (const auto seconds = ToNumber<uint16_t>(value)) found = std::chrono::seconds(*seconds);
    }
  }
  return found;
}

// A batch script keeps the step variables of whatever submitted it. But slurmstepd takes the
// umask's variable away from a batch script, and every srun sets it again.
bool IsBatchScript(const Environment& environment) {
  return Lookup(environment, "ENVIRONMENT") == "BATCH" && !Lookup(environment, "SLURM_UMASK");
}

// Every step and job below an `srun --pty` inherits its variable. Only its own task has a terminal,
// and only an interactive shell puts a command into a process group of its own.
bool IsUnderInteractiveShell(const Environment& environment) {
  if (!Lookup(environment, "SLURM_PTY_PORT")) return false;
  const std::optional<pid_t> task = FindSlurmTask(environment);
  const bool has_terminal = ReadProcess(task.value_or(getpid())).value_or(Process()).has_terminal;
  return has_terminal && (!task || getpgid(*task) != getpgrp());
}

std::optional<SlurmMemory> MemoryInVariables(const Environment& environment) {
  const auto amount = [&](const char* name) -> Bytes {
    return NumberIn<uint32_t>(environment, name).value_or(0);
  };
  if (const Bytes mib = amount("SLURM_MEM_PER_NODE")) return SlurmMemory{mib * kMiB, true};
  const Bytes per_gpu =
      amount("SLURM_MEM_PER_GPU") * std::min<Bytes>(amount("SLURM_GPUS_ON_NODE"), 256);
  const Bytes per_cpu =
      amount("SLURM_MEM_PER_CPU") * std::min<Bytes>(amount("SLURM_CPUS_ON_NODE"), 2000);
  if (per_gpu == 0 && per_cpu == 0) return std::nullopt;
  return SlurmMemory{(per_gpu > 0 ? per_gpu : per_cpu) * kMiB};
}

}  // namespace

std::optional<pid_t> FindSlurmTask(const Environment& environment) {
  const std::optional<pid_t> pid = NumberIn<pid_t>(environment, "SLURM_TASK_PID");
  return pid && StartedWith(*pid, "SLURM_TASK_PID", std::to_string(*pid)) ? pid : std::nullopt;
}

int SlurmStep::tasks() const { return std::reduce(tasks_per_node.begin(), tasks_per_node.end()); }

Result<std::optional<SlurmStep>> ReadSlurmStep(const Environment& environment) {
  const auto job = NumberIn<uint32_t>(environment, "SLURM_JOB_ID");
  const auto number = NumberIn<uint32_t>(environment, "SLURM_STEP_ID");
  const auto nodes = Lookup(environment, "SLURM_STEP_NODELIST");
  if (!job || !number || !nodes || *number >= kFirstSpecialStep || IsBatchScript(environment) ||
      IsUnderInteractiveShell(environment)) {
    return std::optional<SlurmStep>();
  }
  // As below an salloc that the step's task has run.
  if (const auto task = FindSlurmTask(environment);
      task && !StartedWith(*task, "SLURM_JOB_ID", std::to_string(*job)))
    return std::optional<SlurmStep>();
  const auto unusable = [](const char* name, const Error& error) {
    return Fail("{} cannot be read: {}; give the flags yourself, with --no-slurm", name,
                error.message);
  };
  const Result<std::vector<std::string>> names = ExpandNodeList(*nodes);
  if (!names) return unusable("SLURM_STEP_NODELIST", names.error());
  const auto counts_text = Lookup(environment, "SLURM_STEP_TASKS_PER_NODE");
  const Result<std::vector<int>> counts =
      counts_text ? ExpandCounts(*counts_text) : std::vector(names->size(), 1);
  if (!counts) return unusable("SLURM_STEP_TASKS_PER_NODE", counts.error());
  const SlurmStep step{.id = fmt::format("{}.{}", *job, *number),
                       .nodes = *names,
                       .tasks_per_node = *counts,
                       .node = NumberIn(environment, "SLURM_NODEID").value_or(0),
                       .task = NumberIn(environment, "SLURM_PROCID").value_or(0),
                       .local_task = NumberIn(environment, "SLURM_LOCALID").value_or(0),
                       .port = PortOf(environment, *job, *number),
                       .gpus = CountGpus(environment)};
  if (step.node < 0 || step.node >= std::ssize(step.nodes) || counts->size() != names->size()) {
    return unusable("SLURM_STEP_NODELIST",
                    {"it does not fit SLURM_NODEID and SLURM_STEP_TASKS_PER_NODE"});
  }
  return std::optional(step);
}

std::optional<SlurmMemory> ReadSlurmMemory(const Environment& environment, bool in_step,
                                           bool is_needed) {
  if (!Lookup(environment, "SLURM_JOB_ID") || !Lookup(environment, "SLURMD_NODENAME"))
    return std::nullopt;
  const std::array names = {"SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU"};
  const auto given =
      std::ranges::count_if(names, [&](const char* name) { return environment.contains(name); });
  // srun has asked for what one variable says, wherever that came from. So the controller is spared
  // a question from every node.
  const bool is_certain = given == 1 && in_step && !Lookup(environment, "SLURM_PTY_PORT");
  if (is_certain || (!is_needed && !Lookup(environment, names[0])))
    return given == 1 ? MemoryInVariables(environment) : std::nullopt;

  const std::optional<JobRecord> job = AskSlurmAboutJob(environment);
  const bool may_be_inherited =
      given > 1 || (!in_step && IsBatchScript(environment) && Lookup(environment, "SLURM_STEP_ID"));
  if (!job) return may_be_inherited ? std::nullopt : MemoryInVariables(environment);
  Environment own = environment;
  for (const std::string& name : InheritedRequests(environment, *job)) own.erase(name);
  for (const auto& [name, field] :
       {std::pair(names[0], "MinMemoryNode"), {names[1], "MinMemoryCPU"}}) {
    if (const Result<Bytes> size = ParseSize(Lookup(*job, field).value_or("")))
      own[name] = std::to_string(*size / kMiB);
  }
  if (own.contains(names[2])) own.erase(names[0]);  // the record has their product as well
  return MemoryInVariables(own);
}

std::optional<Duration> ReadKillWait(const Environment& environment) {
  if (!Lookup(environment, "SLURM_JOB_ID")) return std::nullopt;
  const std::string chosen = Lookup(environment, "SLURM_CONF").value_or("");
  for (const char* path : {chosen.c_str(), "/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf",
                           "/run/slurm/conf/slurm.conf", "/usr/local/etc/slurm.conf"}) {
    if (Exists(path)) return KillWaitIn(path, 0).value_or(kDefaultKillWait);
  }
  return kDefaultKillWait;
}

}  // namespace rankrun
