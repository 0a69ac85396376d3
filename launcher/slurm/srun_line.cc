#include "launcher/slurm/srun_line.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "launcher/options/settings.h"
#include "launcher/slurm/job_record.h"
#include "launcher/slurm/node_list.h"
#include "launcher/slurm/requeue.h"

namespace rankrun {
namespace {

using Argv = std::vector<std::string>;

// Such as "-N2", "--nodes 2" or "--nodes=2".
bool HasFlag(const Argv& flags, std::string_view letter, const std::string& name) {
  return std::ranges::any_of(flags, [&](const std::string& word) {
    return word == name || word.starts_with(name + "=") ||
           (!letter.empty() && word.starts_with(letter));
  });
}

// Moves flags that are rankrun's from before the `--` to after it. srun has none of these.
void MoveOwnFlags(Argv& srun_flags, Argv& launcher_words) {
  auto place = launcher_words.begin();
  if (place != launcher_words.end() && (*place == "exec" || *place == "launch")) ++place;
  for (auto word = srun_flags.begin(); word != srun_flags.end();) {
    const std::string flag = ReplaceAll(word->substr(0, word->find('=')), "_", "-");
    const bool has_next_word =
        flag == "--max-requeues" && !Contains(*word, "=") && word + 1 != srun_flags.end();
    if (flag != "--requeue" && flag != "--max-requeues" && flag != "--dry-run") {
      ++word;
      continue;
    }
    const auto end = word + (has_next_word ? 2 : 1);
    place = launcher_words.insert(place, word, end) + (end - word);
    word = srun_flags.erase(word, end);
  }
}

// A step that names no GPUs gets the job's number for each task, and this one has fewer tasks.
void AskForAllGpus(const Argv& given, const Environment& environment, SrunLine& line) {
  const int per_task = GpusPerTask(environment);
  const auto tasks = ExpandCounts(Lookup(environment, "SLURM_TASKS_PER_NODE").value_or(""));
  if (per_task == 0 || !tasks || HasFlag(given, "--gpus", "--gres") ||
      HasFlag(given, "-G", "--gpus"))
    return;
  const bool is_part = HasFlag(given, "-N", "--nodes") || HasFlag(given, "-w", "--nodelist");
  const auto [fewest, most] = std::ranges::minmax(*tasks);
  line.argv.push_back(
      is_part || fewest == most
          ? fmt::format("--gres=gpu:{}", int64_t{fewest} * per_task)
          : fmt::format("--gpus={}",
                        std::reduce(tasks->begin(), tasks->end(), int64_t{0}) * per_task));
}

// srun would take these for flags, although they describe a job or step that submitted this job.
Environment WithoutInherited(Environment environment, SrunLine& line) {
  const std::optional<JobRecord> job = AskSlurmAboutJob(environment);
  Argv names = job ? InheritedRequests(environment, *job) : Argv();
  if (environment.contains("SLURM_CPU_BIND_LIST")) {  // Slurm's own, and never a user's
    names.insert(names.end(), {"SLURM_CPU_BIND", "SLURM_CPU_BIND_LIST", "SLURM_CPU_BIND_TYPE"});
  }
  names.insert(names.end(), {"SLURM_PTY_PORT", "SLURM_STEP_RESV_PORTS"});
  for (const std::string& name : names) {
    if (environment.erase(name) > 0) line.unset.push_back(name);
  }
  return environment;
}

bool AsksForManyTasksPerNode(const Argv& given) {
  return HasFlag(given, "", "--ntasks-per-node") &&
         !Contains(ReplaceAll(Join(given, " "), "=", " ") + " ", "--ntasks-per-node 1 ");
}

void AddLayout(const Argv& given, const Environment& environment, SrunLine& line) {
  if (HasFlag(given, "-n", "--ntasks") || AsksForManyTasksPerNode(given)) return;
  line.argv.emplace_back("--ntasks-per-node=1");
  AskForAllGpus(given, environment, line);
  for (const char* name :
       {"SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_GPUS_PER_TASK",
        "SLURM_TRES_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_CPUS_PER_TASK"}) {
    if (Lookup(environment, name)) line.unset.emplace_back(name);
  }
  for (const char* name : {"SLURM_TRES_BIND", "SLURM_GPU_BIND"}) {  // the one task needs them all
    if (Lookup(environment, name)) line.unset.emplace_back(name);
  }
  if (HasFlag(given, "-w", "--nodelist") && !HasFlag(given, "-N", "--nodes")) {
    for (const char* name : {"SLURM_NNODES", "SLURM_JOB_NUM_NODES"}) {
      if (Lookup(environment, name)) line.unset.emplace_back(name);
    }
  }
  // The one task gets all of the job's CPUs on its node; srun does not take sbatch's -c by itself.
  const auto cpus = ExpandCounts(Lookup(environment, "SLURM_JOB_CPUS_PER_NODE").value_or(""));
  if (cpus && !HasFlag(given, "-c", "--cpus-per-task") && !HasFlag(given, "", "--cpus-per-gpu") &&
      !Lookup(environment, "SLURM_CPUS_PER_GPU")) {
    line.argv.push_back(fmt::format("--cpus-per-task={}", std::ranges::min(*cpus)));
  }
}

}  // namespace

Result<SrunLine> MakeSrunLine(const Argv& arguments, const Environment& environment,
                              const std::string& own_path) {
  const auto separator = std::ranges::find(arguments, "--");
  Argv srun_flags(arguments.begin(), separator);
  if (HasFlag(srun_flags, "", "--help") || HasFlag(srun_flags, "", "-h"))
    return SrunLine{.help = true};
  if (separator == arguments.end()) {
    return Fail(
        "put -- between srun's flags and rankrun's: rankrun slurm [SRUN FLAGS] -- [FLAGS] SCRIPT");
  }
  Argv words(separator + 1, arguments.end());
  MoveOwnFlags(srun_flags, words);
  RANKRUN_ASSIGN(const CommandLine command_line, ParseCommandLine(words));
  if (command_line.Find("help") != nullptr) return SrunLine{.help = true};
  Settings settings;
  RANKRUN_TRY(ApplySettings(command_line, environment, settings));
  if (settings.command.empty()) return Fail("no script given; put it after the --");
  RANKRUN_TRY(CheckRequeue(settings));
  const auto own_flags_end = words.end() - std::ssize(command_line.command);
  words.erase(std::remove_if(words.begin(), own_flags_end,
                             [](const std::string& word) {
                               return ReplaceAll(word, "_", "-").starts_with("--dry-run");
                             }),
              own_flags_end);

  // With --disable-status, one SIGINT is passed on to the tasks. The user's flags come last to win.
  const bool is_elastic = settings.nodes.min < settings.nodes.max;
  SrunLine line{.argv = {"srun", "--disable-status", "--export=ALL",
                         is_elastic ? "--kill-on-bad-exit=0" : "--kill-on-bad-exit=1"},
                .is_elastic = is_elastic,
                .dry_run = settings.dry_run != DryRun::kNo};
  const Environment own = WithoutInherited(environment, line);
  if (settings.mode != Mode::kExec || !settings.slurm_ranks) AddLayout(srun_flags, own, line);
  line.argv.insert(line.argv.end(), srun_flags.begin(), srun_flags.end());
  line.argv.push_back(own_path);
  line.argv.insert(line.argv.end(), words.begin(), words.end());
  return line;
}

std::string FormatForShell(const SrunLine& line) {
  Argv words;
  if (!line.unset.empty()) words.emplace_back("env");
  for (const std::string& name : line.unset) words.push_back("-u " + name);
  for (const std::string& word : line.argv) words.push_back(ShellQuoted(word));
  return Join(words, " ") + "\n";
}

}  // namespace rankrun
