#include "launcher/slurm/step.h"

#include <numeric>

#include "base/files.h"
#include "base/text.h"
#include "host/command.h"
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

}  // namespace

int SlurmStep::tasks() const { return std::reduce(tasks_per_node.begin(), tasks_per_node.end()); }

Result<std::optional<SlurmStep>> ReadSlurmStep(const Environment& environment) {
  const auto job = NumberIn<uint32_t>(environment, "SLURM_JOB_ID");
  const auto number = NumberIn<uint32_t>(environment, "SLURM_STEP_ID");
  const auto nodes = Lookup(environment, "SLURM_STEP_NODELIST");
  if (!job || !number || !nodes || *number >= kFirstSpecialStep ||
      Lookup(environment, "SLURM_PTY_PORT")) {
    return std::optional<SlurmStep>();
  }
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

std::optional<SlurmMemory> ReadSlurmMemory(const Environment& environment) {
  const auto amount = [&](const char* name) -> Bytes {
    return NumberIn<uint32_t>(environment, name).value_or(0);
  };
  if (!Lookup(environment, "SLURM_JOB_ID") || !Lookup(environment, "SLURMD_NODENAME"))
    return std::nullopt;
  if (const Bytes mib = amount("SLURM_MEM_PER_NODE")) return SlurmMemory{mib * kMiB, true};
  const Bytes per_gpu =
      amount("SLURM_MEM_PER_GPU") * std::min<Bytes>(amount("SLURM_GPUS_ON_NODE"), 256);
  const Bytes per_cpu =
      amount("SLURM_MEM_PER_CPU") * std::min<Bytes>(amount("SLURM_CPUS_ON_NODE"), 2000);
  if (per_gpu == 0 && per_cpu == 0) return std::nullopt;
  return SlurmMemory{(per_gpu > 0 ? per_gpu : per_cpu) * kMiB};
}

std::optional<SlurmMemory> AskSlurmForMemory(const Environment& environment) {
  const std::string job = Lookup(environment, "SLURM_JOB_ID").value_or("");
  const std::string fields =
      OutputOf({"scontrol", "show", "job", job}, environment, 10s).value_or("");
  Environment told = environment;
  for (const std::string_view field : Words(fields)) {
    const std::string mib =
        std::to_string(ParseSize(field.substr(field.find('=') + 1)).value_or(0) / kMiB);
    if (field.starts_with("MinMemoryNode=")) told.try_emplace("SLURM_MEM_PER_NODE", mib);
    if (field.starts_with("MinMemoryCPU=")) told.try_emplace("SLURM_MEM_PER_CPU", mib);
  }
  return ReadSlurmMemory(told);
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
