#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>

#include "base/files.h"
#include "base/json.h"
#include "base/text.h"
#include "host/gpu/gpu_probe.h"
#include "host/installation.h"
#include "host/memory/memory_pools.h"
#include "host/net/net.h"
#include "host/process/command.h"
#include "host/process/process_tag.h"
#include "host/process/spawn.h"
#include "in_rank/journal/journal_format.h"
#include "launcher/commands/subcommand.h"
#include "launcher/slurm/step.h"
#include "supervisor/cleanup/strays.h"
#include "supervisor/history/history_folder.h"
#include "supervisor/report/closing_block.h"
#include "supervisor/report/kernel_gaps.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {
namespace {

constexpr int kDoctorVersion = 1;
constexpr Duration kPatience = 1min;

// kOff is a protection that jobs can do without; kFail keeps them from running.
enum class Grade { kOk, kOff, kWarn, kFail };
constexpr const char* kGradeNames[] = {"ok", "off", "warn", "fail"};

struct Finding {
  Grade grade = Grade::kOk;
  std::string found;
  std::string advice;
};

Finding Containment(const Environment& environment) {
  if (const Status usable = CheckProcIsOurs(); !usable)
    return {Grade::kFail, usable.error().message};
  const Result<RunFolder> folder = RunFolder::Create(environment);
  if (!folder) {
    return {Grade::kWarn,
            "a keeper holds each rank's processes, but no run can be recorded: " +
                folder.error().message,
            "set RANKRUN_STATE_DIR to a local folder of your own"};
  }
  folder->Remove();
  utsname system{};
  uname(&system);
  const std::string found =
      fmt::format("a keeper holds each rank's processes (Linux {}); runs are recorded in {}",
                  system.release, ParentOf(folder->path()));
  if (NewProcessTag()) return {Grade::kOk, found};
  return {Grade::kWarn,
          found + "; processes cannot be tagged, so `rankrun clean` will not find them",
          "ask for ulimit -x to be unlimited"};
}

Finding Kernel() {
  const std::vector<std::string> gaps = KernelGaps();
  if (gaps.empty()) return {Grade::kOk, "it shows all that rankrun reads"};
  return {Grade::kWarn, Join(gaps, "; ")};
}

Finding Cgroup() {
  const MemoryPool pool = MemoryPools().Smallest();
  const std::string guard =
      fmt::format("the node guard watches {} of {}", FormatSize(pool.limit), pool.name);
  if (const auto folder = RankCgroups::FindDelegated()) {
    return {Grade::kOk,
            fmt::format("{} is delegated, so the kernel can back --max-rss; {}", *folder, guard)};
  }
  return {Grade::kOff, "none is delegated, so budgets rest on sampling; " + guard,
          "for a kernel backstop, start with systemd-run --user --scope -p Delegate=yes"};
}

Finding JournalLibrary() {
  const auto library = FindSupportFile(RANKRUN_JOURNAL_LIBRARY);
  if (library && FindSupportFile("python"))
    return {Grade::kOk, "leaked shared memory is traced by " + *library};
  return {Grade::kWarn,
          "lib/rankrun is missing, so leaked shared memory stays and tracebacks need @record",
          "copy lib/rankrun along with bin/rankrun"};
}

Finding PastRuns(const Environment& environment) {
  const Result<std::string> folder = HistoryFolder(environment);
  const char* advice = "set XDG_STATE_HOME to a folder of your own";
  if (!folder) return {Grade::kOff, "no run is kept: " + folder.error().message, advice};
  std::string nearest = *folder;
  while (!Exists(nearest)) nearest = ParentOf(nearest);
  if (const Status usable = CheckHomeIsOurs(*folder, environment); !usable)
    return {Grade::kOff, "no run is kept: " + usable.error().message, advice};
  if (access(nearest.c_str(), W_OK) != 0 || (nearest == *folder && !IsPrivateFolder(nearest)))
    return {Grade::kOff, fmt::format("no run is kept, as {} cannot be a private folder", *folder),
            advice};
  return {Grade::kOk, "past runs are kept in " + *folder};
}

Finding SharedMemory() {
  const std::optional<ShmSpace> space = ReadShmSpace();
  if (!space && IsFolder("/dev/shm")) return {Grade::kOk, "it has no limit"};
  if (!space)
    return {Grade::kWarn, "there is no /dev/shm, which DataLoader workers need",
            "mount a tmpfs there"};
  const std::string found =
      fmt::format("{} free of {}", FormatSize(space->free), FormatSize(space->size));
  if (const auto warning = SmallShmWarning(space->size)) return {Grade::kWarn, found, *warning};
  if (space->free < space->size / 10)
    return {Grade::kWarn, found, "see what rankrun clean --dry-run lists"};
  return {Grade::kOk, found};
}

Finding Limits() {
  const auto limit = [](auto resource) {
    rlimit both{};
    getrlimit(resource, &both);
    return both.rlim_cur;
  };
  const auto shown = [](rlim_t value) {
    return value == RLIM_INFINITY ? "unlimited" : std::to_string(value);
  };
  const rlim_t locked = limit(RLIMIT_MEMLOCK);
  const std::string found =
      fmt::format("open files {}, processes {}, locked memory {}", shown(limit(RLIMIT_NOFILE)),
                  shown(limit(RLIMIT_NPROC)),
                  locked == RLIM_INFINITY ? "unlimited" : FormatSize(static_cast<Bytes>(locked)));
  std::vector<std::string> advice;
  if (limit(RLIMIT_NOFILE) < 4096)
    advice.emplace_back("DataLoaders pass tensors as open files: raise ulimit -n");
  if (limit(RLIMIT_NPROC) < 4096)
    advice.emplace_back("threads count as processes: raise ulimit -u");
  if (locked != RLIM_INFINITY && Exists("/dev/infiniband"))
    advice.emplace_back("InfiniBand needs ulimit -l unlimited");
  if (limit(RLIMIT_AS) != RLIM_INFINITY) advice.emplace_back("CUDA needs ulimit -v unlimited");
  return {advice.empty() ? Grade::kOk : Grade::kWarn, found, Join(advice, "; ")};
}

Finding Python(const Environment& environment) {
  const Result<Interpreter> python = FindPython(environment);
  if (!python) return {Grade::kWarn, python.error().message};
  const std::string which = fmt::format("{} (from {})", python->name, python->source);
  const Result<std::string> versions =
      OutputOf({python->name, "-c",
                "import platform, torch, torch.distributed as d\n"
                "backends = [b for b in ('gloo', 'nccl') if d.is_available() and getattr(d, "
                "f'is_{b}_available')()]\n"
                "print(f'Python {platform.python_version()}, torch {torch.__version__} with', ', "
                "'.join(backends) or 'no backend')"},
               environment, kPatience);
  if (versions)
    return {Grade::kOk, fmt::format("{}: {}", which, Split(Trim(*versions), '\n').back())};
  return {Grade::kWarn, fmt::format("{} cannot import torch: {}", which, versions.error().message),
          "activate your environment, or set PYTHON_EXEC"};
}

Finding Driver(const GpuSnapshot& snapshot, const Environment& environment) {
  if (snapshot.gpus.empty() && snapshot.cuda_uuids && !snapshot.cuda_uuids->empty()) {
    return {Grade::kWarn,
            fmt::format("CUDA shows {}, but --max-vram cannot be enforced without NVML: {}",
                        Counted(snapshot.cuda_uuids->size(), "GPU"), snapshot.problem),
            "in a container, add utility to NVIDIA_DRIVER_CAPABILITIES"};
  }
  if (snapshot.driver_failed)
    return {Grade::kWarn, snapshot.problem, "see nvidia-smi; the node may need a reboot"};
  if (snapshot.gpus.empty()) return {Grade::kOff, snapshot.problem};
  const auto blind = std::ranges::find_if(
      snapshot.gpus, [](const Gpu& gpu) { return !gpu.listing_problem.empty(); });
  if (blind != snapshot.gpus.end()) {
    return {Grade::kWarn,
            "it lists no processes, so --max-vram cannot be enforced: " + blind->listing_problem};
  }
  const Result<std::string> libraries =
      OutputOf({FindSupportFile("gpucheck").value_or("lib/rankrun/gpucheck"),
                FindPython(environment).value_or({"python3"}).name, "--libraries"},
               environment, kPatience);
  return {Grade::kOk, libraries
                          ? fmt::format("it answers, and --preflight can test the GPUs with {}",
                                        Trim(*libraries))
                          : "it answers, but --preflight cannot run: " + libraries.error().message};
}

Finding GpuUse(const Gpu& gpu) {
  std::vector<std::string> holders;
  for (const GpuProcess& holder : gpu.processes) {
    const std::optional<Process> process = ReadProcess(holder.pid);
    holders.push_back((process ? DescribeProcess(*process)
                               : fmt::format("pid {}, which is not visible here", holder.pid)) +
                      (holder.used ? " with " + FormatSize(*holder.used) : ""));
  }
  const std::string found = gpu.total && gpu.used
                                ? fmt::format("{}: {} of {} in use", gpu.uuid,
                                              FormatSize(*gpu.used), FormatSize(*gpu.total))
                                : gpu.uuid + ": the driver gives no total of its memory";
  if (holders.empty()) return {Grade::kOk, found};
  return {Grade::kWarn, fmt::format("{}, by {}", found, JoinSome(holders, holders.size(), 8))};
}

Finding Slurm(const Environment& environment) {
  const std::optional<Duration> kill_wait = ReadKillWait(environment);
  if (!kill_wait) {
    return FindProgram("srun", environment)
               ? Finding{Grade::kOk, "srun is here, and this is outside a job"}
               : Finding{Grade::kOff, "there is no srun on PATH"};
  }
  const auto step = ReadSlurmStep(environment);
  if (!step) return {Grade::kWarn, step.error().message};
  const auto memory = ReadSlurmMemory(environment, step->has_value(), true);
  return {
      Grade::kOk,
      fmt::format(
          "{}; {}SIGKILL follows SIGTERM after {}",
          *step ? fmt::format("step {} has {} and {} here", (*step)->id,
                              Counted((*step)->nodes.size(), "node"), Counted((*step)->gpus, "GPU"))
                : "in job " + Lookup(environment, "SLURM_JOB_ID").value_or(""),
          memory ? FormatSize(memory->bytes) + " of memory; " : "", FormatDuration(*kill_wait))};
}

Finding Leftovers(const Environment& environment, const GpuSnapshot& snapshot) {
  const std::vector<FoundRun> runs = FinishDeadRuns(environment, {.dry_run = true});
  std::vector<std::string> parts;
  for (const FoundRun& run : runs) {
    const std::string left = Summary(run.cleanup);
    if (!left.empty())
      parts.push_back(fmt::format("a dead run of {} left {}", Quoted(run.record.command), left));
  }
  if (const size_t count = FindStrayProcesses(snapshot, runs).size())
    parts.push_back(Counted(count, "orphaned GPU holder"));
  if (const size_t count = FindStrayObjects(runs, {}).size())
    parts.push_back(Counted(count, "unused file") + " in /dev/shm");
  if (parts.empty()) return {Grade::kOk, "none"};
  return {Grade::kWarn, JoinSome(parts, parts.size()), "run rankrun clean"};
}

Result<int> RunDoctor(const Arguments& arguments) {
  const Environment environment = CurrentEnvironment();
  const GpuSnapshot snapshot = SnapshotGpus(environment, kPatience);
  std::vector<std::pair<std::string, Finding>> findings = {
      {"containment", Containment(environment)},
      {"cgroup", Cgroup()},
      {"journal", JournalLibrary()},
      {"shm", SharedMemory()},
      {"limits", Limits()},
      {"python", Python(environment)},
      {"driver", Driver(snapshot, environment)}};
  for (const Gpu& gpu : snapshot.gpus)
    findings.emplace_back(fmt::format("gpu{}", gpu.index), GpuUse(gpu));
  findings.emplace_back("slurm", Slurm(environment));
  findings.emplace_back("leftovers", Leftovers(environment, snapshot));
  findings.emplace_back("kernel", Kernel());
  findings.emplace_back("history", PastRuns(environment));

  std::string text;
  Json::Array checks;
  bool failed = false;
  for (const auto& [name, finding] : findings) {
    const char* grade = kGradeNames[static_cast<int>(finding.grade)];
    text += fmt::format("{:<4}  {:<11}  {}\n", grade, name, Printable(finding.found));
    if (!finding.advice.empty()) text += fmt::format("{:19}try: {}\n", "", finding.advice);
    checks.emplace_back(
        Json::Object{{"name", name},
                     {"status", grade},
                     {"found", finding.found},
                     {"advice", finding.advice.empty() ? Json() : Json(finding.advice)}});
    failed |= finding.grade == Grade::kFail;
  }
  const Json json =
      Json::Object{{"version", kDoctorVersion}, {"host", HostName()}, {"checks", checks}};
  return std::max(Print(arguments.Has("json") ? json.Pretty() : text), failed ? 1 : 0);
}

}  // namespace

Subcommand DoctorSubcommand() {
  return {"doctor",
          "[--json]",
          "show what protects a job on this node",
          "Says what protection is in force on this node, and how to get more. It changes nothing.",
          {{"json", "", "Print JSON"}},
          0,
          RunDoctor};
}

}  // namespace rankrun
