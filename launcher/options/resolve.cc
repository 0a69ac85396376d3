#include "launcher/options/resolve.h"

#include <unistd.h>

#include <algorithm>

#include "base/files.h"
#include "base/macros.h"
#include "base/random.h"
#include "base/text.h"
#include "host/installation.h"
#include "host/process/left_running.h"
#include "host/process/spawn.h"
#include "in_rank/journal/leave_running.h"
#include "launcher/commands/subcommand.h"
#include "launcher/options/devices.h"
#include "launcher/options/preloading.h"
#include "launcher/options/resolve_nodes.h"
#include "supervisor/keeper/rank_command.h"

namespace rankrun {
namespace {

constexpr const char* kRunPath =
    "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')";

Status CheckHasCommand(const Settings& settings) {
  if (!settings.command.empty() && !settings.command[0].empty()) return kOk;
  if (settings.mode == Mode::kExec)
    return Fail("no command given; use rankrun exec [FLAGS] -- COMMAND");
  for (const Given& given : settings.given) {
    if (given.value.ends_with(".py")) {
      return Fail("no script given: --{} took {} as its value; is a shell variable unset?",
                  given.name, Quoted(given.value));
    }
  }
  if (!settings.command.empty())
    return Fail("the script's name is empty; is a shell variable unset?");
  return Fail("no script given; use rankrun [FLAGS] SCRIPT [ARGS], or see rankrun --help");
}

Status CheckScriptExists(const std::string& script, int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    const std::string path = ExpandMacros(script, {{"local_rank", std::to_string(rank)}});
    // Python takes "-" and its own options in this place too, and paths into a zip file.
    if (Exists(path) || path.starts_with('-') || Contains(path, ".zip/")) continue;
    const std::string folder = Contains(path, "/") ? ParentOf(path) + "/" : "";
    std::vector<std::string> known = ListFolder(ParentOf(path));
    for (const std::string& name : folder.empty() ? SubcommandNames() : std::vector<std::string>())
      known.push_back(name);
    if (const auto close = ClosestMatch(BaseName(path), known)) {
      return Fail("there is no script {}; did you mean {}{}?", Quoted(path), Printable(folder),
                  Printable(*close));
    }
    return Fail(
        "there is no script {}; check the path, or use -m for a module and --no-python for a "
        "program",
        Quoted(path));
  }
  return kOk;
}

// Such a wrapper may enter a container, which has other files.
bool PythonIsWrapped(const Environment& environment) {
  const auto program = FindProgram(Lookup(environment, "PYTHON_EXEC").value_or(""), environment);
  return program && ReadFile(*program, 2).value_or("") == "#!";
}

// A plug-in only places log files, so a job that names a real one can run without it.
Status CheckLogsSpecs(const std::string& name, ResolvedJob& job) {
  if (name == "default") return kOk;
  const Result<std::string> known = AskPython(
      "from importlib.metadata import distributions as d\n"
      "print(*(e.name for p in d() for e in p.entry_points if e.group == 'torchrun.logs_specs'))",
      job.spec.environment);
  if (!known || std::ranges::count(Words(*known), name) == 0)
    return Fail("--logs-specs: the job's Python has no plug-in {}; leave the option out",
                Quoted(name));
  job.warnings.emplace_back(
      "--logs-specs is ignored, as rankrun loads no Python plug-ins; logs follow --log-dir, --tee "
      "and --redirects");
  return kOk;
}

Status ResolveCommand(const Settings& settings, ResolvedJob& job) {
  JobSpec& spec = job.spec;
  const bool uses_python = settings.run_path || !settings.no_python;
  const bool passes_rank = settings.mode == Mode::kLaunch && !settings.use_env;
  if (!uses_python && settings.module) {
    return Fail("--no-python and --module contradict each other; leave out one of them");
  }
  if (!uses_python && passes_rank) {
    return Fail("`rankrun launch --no-python` needs --use-env; add it");
  }
  if (passes_rank) {
    spec.command.insert(spec.command.begin() + 1, settings.underscore_local_rank
                                                      ? "--local_rank=${local_rank}"
                                                      : "--local-rank=${local_rank}");
  }

  if (!uses_python) return kOk;

  if (settings.run_path || !settings.module) {
    if (const Status found = CheckScriptExists(spec.command[0], spec.ranks); !found) {
      if (!PythonIsWrapped(spec.environment)) return found.error();
      job.warnings.push_back(found.error().message + " (PYTHON_EXEC may find it)");
    }
  }
  RANKRUN_ASSIGN(const Interpreter python, FindPython(spec.environment));
  job.derived.push_back({"python", python.name, python.source});
  std::vector<std::string> head = {python.name, "-u"};
  if (settings.run_path) {
    head.insert(head.end(), {"-c", kRunPath});
  } else if (settings.module) {
    head.emplace_back("-m");
  }
  spec.command.insert(spec.command.begin(), head.begin(), head.end());
  return kOk;
}

Status ResolveRanks(const Settings& settings, ResolvedJob& job) {
  JobSpec& spec = job.spec;
  RANKRUN_TRY(ResolveNodes(settings, spec, job.warnings));
  Devices devices(spec.environment);
  RANKRUN_ASSIGN(spec.ranks, devices.CountRanks(settings.ranks));
  if (const std::set<int>& shown = spec.logs.shown_ranks;
      !shown.empty() && *shown.begin() >= spec.ranks && spec.is_alone()) {
    job.warnings.push_back(fmt::format(
        "--local-ranks-filter hides every rank; local ranks go from 0 to {}", spec.ranks - 1));
  }
  if (settings.virtual_local_rank) {
    RANKRUN_ASSIGN(spec.virtual_devices, devices.OnePerRank(spec.ranks));
  }
  RANKRUN_TRY(CheckLogsSpecs(settings.logs_specs, job));
  if (settings.numa_binding && devices.AreAllOtherMakers()) {
    job.warnings.emplace_back("--numa-binding knows only NVIDIA's GPUs, so no rank is bound");
  } else if (settings.numa_binding) {
    RANKRUN_ASSIGN(spec.cpus, devices.CpusPerRank(*settings.numa_binding, spec.ranks));
  }
  return ResolveCommand(settings, job);
}

Status CheckIsolation(const JobSpec& spec) {
  if (!spec.isolate) return kOk;
  if (!spec.leave_running.empty()) {
    return Fail("--leave-running cannot leave what --isolate ends; leave out one of them");
  }
  if (!spec.keep_patterns.empty()) {
    return Fail("--keep-shm cannot keep what --isolate discards; leave out one of them");
  }
  for (const std::string& path :
       {spec.logs.folder.value_or("/"), spec.report_path.value_or("/"), spec.command[0]}) {
    if ((AbsolutePath(path) + "/").starts_with("/dev/shm/")) {
      return Fail("--isolate hides /dev/shm, and with it {}; move that elsewhere", Quoted(path));
    }
  }
  return kOk;
}

Status ResolveRestarts(const Settings& settings, JobSpec& spec) {
  spec.rules.has_own_nccl_timing = spec.environment.contains("TORCH_NCCL_ENABLE_TIMING") ||
                                   spec.environment.contains("NCCL_ENABLE_TIMING");
  spec.rules.has_own_launch_blocking = spec.environment.contains("CUDA_LAUNCH_BLOCKING");
  if (!spec.resume_arguments.empty() && spec.checkpoint_folder.empty())
    return Fail(
        "--resume-args waits for a save; name the folder that the job saves in with "
        "--checkpoint-dir");
  if (spec.preload.empty()) return kOk;
  const std::optional<PreloadablePython> python = FindPreloadablePython(settings);
  if (!python)
    return Fail("--preload runs a Python script or module; leave it out, or give one of those");
  spec.python_words = python->words;
  spec.script_python = python->of_script;
  return kOk;
}

Status CheckMemory(const JobSpec& spec) {
  const MemorySpec& memory = spec.memory;
  if (memory.recycles_by_forecast && spec.checkpoint_folder.empty())
    return Fail("--recycle-at auto chooses a save to restart from; add --checkpoint-dir");
  if (memory.recycle_share > 0 && !memory.has_rss_budget() && !memory.has_vram_budget()) {
    return Fail("--recycle-at is a share of a budget; add --max-rss or --max-vram");
  }
  if (memory.per_inner_rank && !memory.has_rss_budget() && !memory.has_vram_budget())
    return Fail("--per-rank says what a budget is for; add --max-rss or --max-vram");
  if (memory.per_inner_rank && !spec.uses_agent)
    return Fail("--per-rank finds the ranks through the agent; leave --no-python-hook out");
  if (memory.renew_share > 0 && !spec.uses_agent)
    return Fail("--renew-loaders-at works through the agent; leave --no-python-hook out");
  if (memory.renew_share >= 1) return Fail("--renew-loaders-at 100% comes too late; use 80%");
  if (memory.recycle_share > 0 && memory.renew_share >= memory.recycle_share &&
      memory.has_rss_budget())
    return Fail("the job would be recycled first; set --renew-loaders-at below --recycle-at");
  if (!spec.checkpoint_folder.empty() && !spec.uses_journal)
    return Fail(
        "--checkpoint-dir sees saves through the journal's library; leave --no-journal out");
  if (memory.recycle_share >= 1) return Fail("--recycle-at 100% leaves no room to save; use 90%");
  for (const auto& [flag, budgets] :
       {std::pair("--max-rss", &memory.max_rss), std::pair("--max-vram", &memory.max_vram)}) {
    // Another node may have more ranks.
    if (spec.is_alone() && !memory.per_inner_rank && !budgets->exceptions.empty() &&
        budgets->exceptions.rbegin()->first >= spec.ranks) {
      return Fail("{} names local rank {}; use local ranks from 0 to {}", flag,
                  budgets->exceptions.rbegin()->first, spec.ranks - 1);
    }
  }
  return kOk;
}

Status ResolvePreflight(const Settings& settings, JobSpec& spec) {
  const std::optional<std::string> gpucheck = FindSupportFile("gpucheck");
  if (settings.preflight && !gpucheck) {
    return Fail("--preflight needs lib/rankrun/gpucheck; copy lib/rankrun along with bin/rankrun");
  }
  const std::string& command = settings.preflight_command;
  const std::string python = FindPython(spec.environment).value_or({"python3"}).name;
  if (settings.preflight) spec.preflight_command = {*gpucheck, python};
  if (!command.empty()) {
    const std::string first =
        settings.preflight
            ? fmt::format("{} {} || exit\n", ShellQuoted(*gpucheck), ShellQuoted(python))
            : "";
    spec.preflight_command = {"/bin/sh", "-c", first + command};
  }
  spec.rendezvous.quorum.preflight = !spec.preflight_command.empty();
  return kOk;
}

void ResolveHealthPort(ResolvedJob& job) {
  const auto text = LookupNonEmpty(job.spec.environment, "TORCHELASTIC_HEALTH_CHECK_PORT");
  if (!text || !job.spec.has_ranks()) return;  // under `exec` it is for a launcher inside
  const Result<ListenAddress> address = ParseListenAddress(*text);
  if (address) {
    job.spec.health = *address;
  } else {
    job.warnings.push_back("TORCHELASTIC_HEALTH_CHECK_PORT is not served: " +
                           address.error().message);
  }
}

Status CheckLeaveRunning(ResolvedJob& job) {
  constexpr size_t kLongestPattern = 255;
  const std::vector<std::string>& command = job.spec.command;
  for (const std::string& pattern : job.spec.leave_running) {
    if (pattern.size() > kLongestPattern || Contains(pattern, "\n")) {
      return Fail("--leave-running {} is not a pattern; use one line of up to {} bytes",
                  Quoted(pattern), kLongestPattern);
    }
    if (!LeftRunning{{pattern}}.Matches(BaseName(command[0]), command)) continue;
    job.warnings.push_back(fmt::format(
        "--leave-running {} matches the job's own command, so loaders and other copies of it are "
        "neither charged nor ended; use a narrower pattern",
        Quoted(pattern)));
  }
  const auto of_outer_run = LookupNonEmpty(job.spec.environment, LEAVE_RUNNING_VARIABLE);
  if (!of_outer_run || job.spec.isolate) return kOk;
  for (const std::string_view pattern : Split(*of_outer_run, '\n'))
    job.spec.leave_running.emplace_back(pattern);
  return kOk;
}

Status CheckDebugging(ResolvedJob& job) {
  if (!job.spec.debugs) return kOk;
  if (!job.spec.uses_agent)
    return Fail("--pdb works through the agent; leave --no-python-hook out");
  if (job.spec.rules.is_unattended)
    return Fail("--pdb waits for a person, and --unattended expects none; leave out one of them");
  if (isatty(STDIN_FILENO) != 1)
    job.warnings.emplace_back(
        "--pdb has no terminal here, so the debugger will read standard input, and leave at its "
        "end");
  return kOk;
}

void WarnOfLostOutput(ResolvedJob& job) {
  const LogSpec& logs = job.spec.logs;
  if (logs.folder || logs.disabled) return;
  bool only_in_files = !logs.duplicate_filters.out.empty() || !logs.duplicate_filters.err.empty();
  for (int rank = 0; rank < job.spec.ranks; ++rank) {
    for (const Stream stream : kStreams) {
      only_in_files |= logs.redirects[rank][stream] && !logs.tee[rank][stream];
    }
  }
  if (only_in_files) {
    job.warnings.emplace_back(
        "log files are deleted when the job ends; add --log-dir to keep them");
  }
}

}  // namespace

Result<ResolvedJob> Resolve(const Settings& settings) {
  RANKRUN_TRY(CheckHasCommand(settings));
  ResolvedJob job{.spec = settings.spec, .warnings = settings.warnings};
  job.spec.command = settings.command;
  job.spec.title = Join(settings.command, " ");
  job.spec.folder = ReadLink("/proc/self/cwd").value_or("");
  job.spec.id = RandomName(8);
  RANKRUN_TRY(CheckIsolation(job.spec));
  job.spec.rules.is_command = settings.mode == Mode::kExec;
  RANKRUN_TRY(ResolveRestarts(settings, job.spec));
  if (job.spec.has_ranks()) {
    RANKRUN_TRY(ResolveRanks(settings, job));
  } else {
    job.spec.run_id = RandomUuid();
  }
  RANKRUN_TRY(CheckMemory(job.spec));
  if (settings.preflight || !settings.preflight_command.empty())
    RANKRUN_TRY(ResolvePreflight(settings, job.spec));
  RANKRUN_TRY(MakeRankCommand(job.spec, {}));
  RANKRUN_TRY(CheckLeaveRunning(job));
  RANKRUN_TRY(CheckDebugging(job));
  ResolveHealthPort(job);
  WarnOfLostOutput(job);
  return job;
}

}  // namespace rankrun
