#include "supervisor/keeper/rank_command.h"

#include <algorithm>
#include <cctype>

#include "base/exit_codes.h"
#include "base/files.h"
#include "base/macros.h"
#include "base/text.h"
#include "host/process/spawn.h"
#include "in_rank/journal/journal_format.h"
#include "in_rank/journal/leave_running.h"
#include "in_rank/journal/save_format.h"

namespace rankrun {
namespace {

void AddRankVariables(const JobSpec& spec, const RankSetting& setting, Environment& environment) {
  const Placement& placement = setting.placement;
  const Environment variables = {
      {"RANK", std::to_string(placement.first_rank + setting.local_rank)},
      {"LOCAL_RANK", std::to_string(spec.virtual_devices.empty() ? setting.local_rank : 0)},
      {"ROLE_RANK", std::to_string(placement.first_role_rank + setting.local_rank)},
      {"GROUP_RANK", std::to_string(placement.node_rank)},
      {"WORLD_SIZE", std::to_string(placement.world_size)},
      {"LOCAL_WORLD_SIZE", std::to_string(spec.ranks)},
      {"ROLE_WORLD_SIZE", std::to_string(placement.role_size)},
      {"GROUP_WORLD_SIZE", std::to_string(placement.nodes)},
      {"ROLE_NAME", spec.role},
      {"MASTER_ADDR", setting.store_address},
      {"MASTER_PORT", setting.store_port},
      {"TORCHELASTIC_RUN_ID", spec.run_id},
      {"TORCHELASTIC_RESTART_COUNT", std::to_string(setting.restarts)},
      {"TORCHELASTIC_MAX_RESTARTS", std::to_string(setting.max_restarts)},
      {"TORCHELASTIC_USE_AGENT_STORE", spec.store.hosted_by_rank0 ? "False" : "True"},
      {"TORCHELASTIC_ERROR_FILE", setting.error_file},
      {"TORCHELASTIC_SIGNALS_TO_HANDLE", spec.signals_to_handle_text}};
  for (const auto& [name, value] : variables) environment[name] = value;
  if (!spec.virtual_devices.empty()) {
    environment["CUDA_VISIBLE_DEVICES"] = setting.local_rank < std::ssize(setting.gpus)
                                              ? setting.gpus[setting.local_rank].name
                                              : spec.virtual_devices.at(setting.local_rank);
  }
}

void AddAgent(const RankSetting& setting, Environment& environment) {
  const std::optional<std::string> path = LookupNonEmpty(environment, "PYTHONPATH");
  environment["PYTHONPATH"] = setting.agent_folder + (path ? ":" + *path : "");
  environment[AGENT_VARIABLE] =
      fmt::format("{}:{}:{}", setting.agent_folder, setting.local_rank, setting.run_folder);
}

// After the user's libraries, so that theirs see the program's calls as it made them.
void AddJournal(const RankSetting& setting, Environment& environment) {
  const std::string preloaded = Lookup(environment, "LD_PRELOAD").value_or("");
  if (!Contains(preloaded, RANKRUN_JOURNAL_LIBRARY)) {  // it is there inside another run
    environment["LD_PRELOAD"] =
        preloaded + (preloaded.empty() ? "" : ":") + setting.journal_library;
  }
  environment[JOURNAL_VARIABLE] = fmt::format("{}{}{}:{}", setting.local_rank, setting.output_rings,
                                              setting.journal_spare, setting.journal);
}

void AddSaves(const JobSpec& spec, const RankSetting& setting, Environment& environment) {
  environment[SAVES_FOLDER_VARIABLE] = spec.real_checkpoint_folder;
  environment[SAVES_SOCKET_VARIABLE] = SavesSocketOf(setting.run_folder);
}

}  // namespace

std::string SavesSocketOf(const std::string& run_folder) {
  return fmt::format("rankrun-saves-{}", BaseName(run_folder));
}

Result<RankCommand> MakeRankCommand(const JobSpec& spec, const RankSetting& setting) {
  RankCommand command{.argv = spec.command, .environment = spec.environment};
  if (!setting.gpus.empty()) command.environment["CUDA_VISIBLE_DEVICES"] = NamesOf(setting.gpus);
  if (setting.times_nccl) command.environment["TORCH_NCCL_ENABLE_TIMING"] = "1";
  if (setting.blocks_launches) command.environment["CUDA_LAUNCH_BLOCKING"] = "1";
  if (spec.has_ranks()) {
    for (std::string& word : command.argv) {
      word = ExpandMacros(word, {{"local_rank", std::to_string(setting.local_rank)}});
    }
    command.environment.try_emplace("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
    if (spec.ranks > 1) command.environment.try_emplace("OMP_NUM_THREADS", "1");
    if (!setting.is_preloader) AddRankVariables(spec, setting, command.environment);
  }
  for (const std::string& word :
       setting.last_save ? spec.resume_arguments : std::vector<std::string>())
    command.argv.push_back(ReplaceAll(word, "{last_save}", *setting.last_save));
  if (setting.is_preflight) command.argv = spec.preflight_command;
  command.environment.erase("RANKRUN_POST_MORTEM");
  if (spec.debugs && !setting.is_preflight) command.environment["RANKRUN_POST_MORTEM"] = "1";
  if (!setting.timer_file.empty())
    command.environment["TORCHELASTIC_TIMER_FILE"] = setting.timer_file;
  if (spec.memory.recycles() || spec.rules.is_unattended || spec.rendezvous.quorum.elastic())
    command.environment["RANKRUN_ATTEMPT"] = std::to_string(setting.attempt);
  if (!setting.heartbeat_file.empty())
    command.environment["RANKRUN_HEARTBEAT"] = setting.heartbeat_file;
  command.environment.erase(AGENT_VARIABLE);  // an outer run's
  if (!setting.agent_folder.empty()) AddAgent(setting, command.environment);
  if (std::ranges::count(spec.preload, "auto") > 0 && setting.local_rank == 0 &&
      !setting.agent_folder.empty() && !setting.is_preflight)
    command.environment["RANKRUN_NOTE_IMPORTS"] = spec.has_ranks() ? "1" : "any";
  command.environment.erase("RANKRUN_RENEW_LOADERS");
  if (spec.memory.renew_share > 0) command.environment["RANKRUN_RENEW_LOADERS"] = "1";
  if (!spec.checkpoint_folder.empty() && !setting.is_preloader && !setting.run_folder.empty())
    AddSaves(spec, setting, command.environment);
  if (!setting.journal_library.empty()) AddJournal(setting, command.environment);
  command.environment.erase(LEAVE_RUNNING_VARIABLE);
  if (!spec.leave_running.empty() && !setting.is_preloader)
    command.environment[LEAVE_RUNNING_VARIABLE] = Join(spec.leave_running, "\n");
  if (!spec.cpus.empty()) command.cpus = spec.cpus.at(setting.local_rank);

  const Result<std::string> program = FindProgram(command.argv.at(0), spec.environment);
  if (!program) {
    return Error{fmt::format("cannot run {}: {}", Quoted(command.argv[0]), program.error().message),
                 program.error().number};
  }
  command.program = *program;
  return command;
}

int ExitCodeForUnrunnable(const Error& error) {
  return error.number == ENOENT ? kExitNotFound : kExitCannotExecute;
}

}  // namespace rankrun
