#include "launcher/slurm/defaults.h"

#include <algorithm>

#include "base/files.h"
#include "base/text.h"
#include "host/process/process.h"
#include "launcher/slurm/job_record.h"
#include "launcher/slurm/node_list.h"
#include "launcher/slurm/requeue.h"
#include "launcher/slurm/step.h"

namespace rankrun {
namespace {

Status Default(Settings& settings, std::string_view option, const auto& value) {
  return settings.Has(option) ? kOk
                              : ApplyOption(option, fmt::format("{}", value), kFromSlurm, settings);
}

// What is left of KillWait is for SIGKILL, the cleanup and the report.
Status FitGrace(Settings& settings, Duration kill_wait) {
  const Duration timeout = settings.spec.rules.shutdown_timeout;
  const Duration fitting =
      kill_wait - std::min(kill_wait / 2, std::max<Duration>(2s, kill_wait / 6));
  if (timeout <= fitting) return kOk;
  if (settings.Has("shutdown-timeout") && timeout >= kill_wait) {
    settings.warnings.push_back(fmt::format(
        "Slurm kills a job {} after its SIGTERM (KillWait), before --shutdown-timeout is over; "
        "use #SBATCH --signal for a longer warning",
        FormatDuration(kill_wait)));
  }
  return Default(settings, "shutdown-timeout", ToSeconds(fitting));
}

void FollowMemory(const std::optional<SlurmStep>& step, const Environment& environment,
                  MemorySpec& spec) {
  const bool needs_it = spec.min_free || spec.max_rss.others.share > 0 ||
                        std::ranges::any_of(spec.max_rss.exceptions,
                                            [](const auto& one) { return one.second.share > 0; });
  const std::optional<SlurmMemory> memory =
      ReadSlurmMemory(environment, step.has_value(), needs_it);
  if (!memory) return;
  spec.allocation = memory->bytes;
  spec.allocation_sharers = step ? std::max(step->tasks_per_node[step->node], 1) : 1;
  spec.guards_allocation = spec.allocation_sharers == 1 && (memory->was_asked_for || spec.min_free);
}

Status CheckOneLauncherPerNode(Settings& settings, const SlurmStep& step) {
  const int tasks = std::ranges::max(step.tasks_per_node);
  const bool is_alone = settings.standalone || (settings.Has("nnodes") && settings.nodes.max == 1);
  const bool has_one_rank = settings.ranks.device.empty() && settings.ranks.number == 1;
  const bool has_own_gpus = GpusPerTask(settings.spec.environment) > 0;
  const bool each_task_is_a_node = settings.Has("nnodes") && settings.nodes.max == step.tasks();
  if (tasks == 1 || (is_alone && (has_one_rank || has_own_gpus)) || each_task_is_a_node) return kOk;
  if (is_alone) {
    if (step.task == 0)
      settings.warnings.push_back(
          fmt::format("each of this step's {} tasks runs a whole job of its own; for one job, use "
                      "`rankrun slurm` without --standalone",
                      step.tasks()));
    return kOk;
  }
  return Fail(
      "this step has {0} tasks on a node, and each would start all of that node's ranks; use "
      "`rankrun slurm` or "
      "`srun --ntasks={1} --ntasks-per-node=1`, or keep {0} tasks and use `rankrun exec "
      "--slurm-ranks -- python ...` "
      "(--no-slurm runs it as it is)",
      tasks, step.nodes.size());
}

// SLURM_JOB_GPUS comes from the batch script, and so tells only of the job's first node.
void WarnOfIdleGpus(Settings& settings, const SlurmStep& step) {
  const Environment& environment = settings.spec.environment;
  const auto nodes = ExpandNodeList(Lookup(environment, "SLURM_JOB_NODELIST").value_or(""));
  const auto of_job = std::ssize(Split(Lookup(environment, "SLURM_JOB_GPUS").value_or(""), ','));
  if (settings.Has("nproc-per-node") || step.gpus != GpusPerTask(environment) ||
      of_job <= step.gpus || !nodes || nodes->front() != step.nodes[step.node]) {
    return;
  }
  settings.warnings.push_back(
      fmt::format("this step has {} of the job's {} GPUs on {}, because of --gpus-per-task; "
                  "`rankrun slurm` uses them all",
                  step.gpus, of_job, Printable(nodes->front())));
}

Status FollowStep(Settings& settings, const SlurmStep& step) {
  RANKRUN_TRY(CheckOneLauncherPerNode(settings, step));
  const bool has_node_to_itself = std::ranges::max(step.tasks_per_node) == 1;
  if (step.gpus > 0 && has_node_to_itself) {
    WarnOfIdleGpus(settings, step);
    RANKRUN_TRY(Default(settings, "nproc-per-node", step.gpus));
  }
  if (settings.standalone) return kOk;
  RANKRUN_TRY(Default(settings, "nnodes", step.nodes.size()));
  const NodeRange& nodes = settings.nodes;
  if (nodes.max == 1) return step.tasks() == 1 ? Default(settings, "rdzv-id", step.id) : kOk;

  // With an endpoint of the user's, the step may be only one part of the job.
  const bool is_static = settings.backend == "static";
  const bool is_whole = nodes.max == step.tasks() && (is_static || nodes.min == nodes.max);
  const bool has_endpoint = settings.Has("rdzv-endpoint") || settings.Has("master-addr") ||
                            settings.backend.starts_with("etcd");
  if (has_endpoint && !is_whole) return kOk;
  if (!is_whole && is_static && !settings.Has("node-rank")) {
    return Fail("--nnodes {} does not fit this step's {}; leave it out, or change srun's --nodes",
                nodes.max, Counted(step.nodes.size(), "node"));
  }
  RANKRUN_TRY(Default(settings, "rdzv-id", step.id));
  if (is_whole)
    RANKRUN_TRY(Default(settings, "node-rank", has_node_to_itself ? step.node : step.task));
  settings.spec.rendezvous.quorum.replaceable = !is_whole;
  if (settings.Has("rdzv-endpoint") || settings.backend.starts_with("etcd")) return kOk;
  if (!is_static) {
    settings.rendezvous_conf.try_emplace("is_host", step.task == 0 ? "1" : "0");
    return Default(settings, "rdzv-endpoint", fmt::format("{}:{}", step.nodes[0], step.port));
  }
  RANKRUN_TRY(Default(settings, "master-addr", step.nodes[0]));
  return Default(settings, "master-port", step.port);
}

// A rank inherits Slurm's variables, which say nothing of a launcher that it starts. But a job that
// it submits inherits the rank's, so what counts is whether Slurm's task already had them.
bool IsInsideRank(const Environment& environment) {
  const std::optional<std::string> run_id = Lookup(environment, "TORCHELASTIC_RUN_ID");
  if (!run_id) return false;
  const std::optional<pid_t> task = FindSlurmTask(environment);
  return !task || !StartedWith(*task, "TORCHELASTIC_RUN_ID", *run_id);
}

void AddRankVariables(const SlurmStep& step, Environment& environment) {
  // A job that a rank has submitted inherits that rank's place, and the address of its store.
  if (environment.contains("GROUP_WORLD_SIZE")) {
    for (const char* name : {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"})
      environment.erase(name);
  }
  for (const auto& [name, value] : {std::pair("RANK", step.task),
                                    {"WORLD_SIZE", step.tasks()},
                                    {"LOCAL_RANK", step.local_task},
                                    {"LOCAL_WORLD_SIZE", step.tasks_per_node[step.node]},
                                    {"GROUP_RANK", step.node},
                                    {"GROUP_WORLD_SIZE", static_cast<int>(step.nodes.size())}}) {
    environment[name] = std::to_string(value);
  }
  environment.try_emplace("MASTER_ADDR", step.nodes[0]);
  environment.try_emplace("MASTER_PORT", std::to_string(step.port));
}

}  // namespace

Status ApplySlurmDefaults(Settings& settings) {
  Environment& environment = settings.spec.environment;
  std::optional<SlurmStep> step;
  if (settings.follows_slurm && !IsInsideRank(environment)) {
    RANKRUN_ASSIGN(step, ReadSlurmStep(environment));
    if (const auto kill_wait = ReadKillWait(environment))
      RANKRUN_TRY(FitGrace(settings, *kill_wait));
    FollowMemory(step, environment, settings.spec.memory);
  }
  RANKRUN_TRY(CheckRequeue(settings));
  if (settings.mode != Mode::kExec) return step ? FollowStep(settings, *step) : kOk;
  if (step && step->tasks() > 1 && settings.spec.rules.is_unattended) {
    return Fail(
        "--unattended cannot restart these tasks together; run one rankrun on each node with "
        "`rankrun slurm`, without exec");
  }
  // Each task would tell of its own end.
  if (step && step->task != 0) settings.spec.notify_command.clear();
  if (settings.spec.rules.requeues && step && step->tasks() > 1) {
    return Fail(
        "--requeue cannot know that other tasks have saved; run one rankrun on each node, without "
        "exec");
  }
  if (settings.spec.hang_timeout > 0s && step && step->tasks() > 1) {
    settings.spec.hang_needs_heartbeat = true;
    if (step->task == 0)
      settings.warnings.emplace_back(
          "--hang-timeout counts only RANKRUN_HEARTBEAT here, since a task cannot see whether the "
          "others are working");
  }
  if (!settings.slurm_ranks) return kOk;
  if (!step) return Fail("--slurm-ranks needs a Slurm step; start it with srun");
  AddRankVariables(*step, environment);
  return kOk;
}

}  // namespace rankrun
