#include "launcher/options/options.h"

#include <algorithm>
#include <filesystem>

#include "base/files.h"
#include "base/text.h"
#include "launcher/options/settings.h"
#include "signals/names.h"
#include "supervisor/diagnose/progress/learnt_timeout.h"
#include "supervisor/report/report_json.h"

namespace rankrun {
namespace {

using Text = std::string_view;

template <typename Field, typename Value>
Status Set(Field& field, Result<Value> parsed) {
  if (!parsed) return parsed.error();
  field = std::move(*parsed);
  return kOk;
}

template <typename Field, typename Value>
Status Set(Field& field, Value value) {
  field = std::move(value);
  return kOk;
}

// The enumerators are in the order of the names.
template <typename Enum>
Result<Enum> ParseEnum(Text text, const std::vector<std::string>& names) {
  RANKRUN_ASSIGN(const std::string name, ParseChoice(text, names));
  return static_cast<Enum>(std::ranges::find(names, name) - names.begin());
}

Result<bool> ParseNegatedSwitch(Text text) {
  RANKRUN_ASSIGN(const bool on, ParseSwitch(text));
  return !on;
}

// torchrun takes the name of a Python plug-in wherever these choices are.
Result<std::string> ParseBuiltIn(Text text, const std::vector<std::string>& choices) {
  Result<std::string> choice = ParseChoice(text, choices);
  if (choice || ClosestMatch(text, choices)) return choice;
  return Fail("{} is not built in, and rankrun loads no Python plug-ins; use one of {}",
              Quoted(text), Join(choices, ", "));
}

Status SetLogFolder(Settings& settings, Text text) {
  LogSpec& logs = settings.spec.logs;
  logs.disabled = text == "/dev/null";
  if (logs.disabled) return kOk;
  logs.folder = text;
  if (Exists(*logs.folder) && !IsFolder(*logs.folder)) {
    return Fail("{} is a file; name a folder (is a shell variable unset?)", Quoted(text));
  }
  return kOk;
}

Status SetCheckpointFolder(Settings& settings, Text text) {
  const std::string& folder = settings.spec.checkpoint_folder = text;
  if (Exists(folder) && !IsFolder(folder))
    return Fail("{} is a file; name the folder that the job saves in", Quoted(text));
  std::error_code error;
  const std::string real = std::filesystem::weakly_canonical(AbsolutePath(folder), error) / "";
  if (error) return Fail("{} cannot be reached: {}", Quoted(text), error.message());
  if (real.size() > 900) return Fail("its path is longer than 900 bytes; use a shorter one");
  settings.spec.real_checkpoint_folder = real;
  settings.spec.rules.waits_for_saves = true;
  return kOk;
}

Status SetStopSignals(Settings& settings, Text text) {
  for (const std::string_view name : Split(text, ',')) {
    if (Trim(name).empty()) continue;
    if (const Result<int> signal = ParseStopSignal(name)) {
      settings.spec.stop_signals.insert(*signal);
    } else {
      settings.warnings.push_back("--signals-to-handle skips one: " + signal.error().message);
    }
  }
  return Set(settings.spec.signals_to_handle_text, text);
}

Status SetKillTimeout(Settings& settings, Text text) {
  RANKRUN_ASSIGN(const Duration timeout, ParseDuration(text));
  if (timeout > 0s) settings.spec.rules.kill_timeout = timeout;  // torchrun's 0 means unset
  return kOk;
}

Status SetReportPath(Settings& settings, Text text) {
  // `--report $UNSET train.py a` must not overwrite the script.
  if (text.ends_with(".py")) return Fail("{} is a script; name a JSON file", Quoted(text));
  RANKRUN_TRY(CheckReportPath(std::string(text)));
  return Set(settings.spec.report_path, AbsolutePath(std::string(text)));
}

Status SetCheckpointSignal(Settings& settings, Text text) {
  RANKRUN_ASSIGN(const int signal, ParseSignal(text));
  if (signal == SIGKILL || signal == SIGSTOP) {
    return Fail("no rank can handle {}; use SIGUSR1", SignalName(signal));
  }
  return Set(settings.spec.rules.checkpoint_signal, signal);
}

Result<Duration> ParsePositiveDuration(Text text) {
  RANKRUN_ASSIGN(const Duration duration, ParseDuration(text));
  if (duration <= 0s) return Fail("{} is not valid; use more than 0", Quoted(text));
  return duration;
}

bool IsAuto(Text text) { return ToLower(Trim(text)) == "auto"; }

Result<double> ParseShareOrOff(Text text) {
  return ParseSwitch(text).value_or(true) ? ParsePercentage(text) : 0.0;
}

Status SetRecycleShare(Settings& settings, Text text) {
  MemorySpec& memory = settings.spec.memory;
  return IsAuto(text) ? Set(memory.recycles_by_forecast, true)
                      : Set(memory.recycle_share, ParseShareOrOff(text));
}

Status SetResumeArguments(Settings& settings, Text text) {
  const std::string rest = ReplaceAll(text, "{last_save}", "");
  for (const Text part : Split(rest, '{')) {
    const Text name = part.substr(0, part.find('}'));
    if (name.size() < part.size() && ClosestMatch(ToLower(Trim(name)), {"last_save"}))
      return Fail("{} is not known; write {{last_save}}", Quoted(fmt::format("{{{}}}", name)));
  }
  return Set(settings.spec.resume_arguments, ParseShellWords(ReplaceAll(text, kNoBreakSpace, " ")));
}

Status SetHangTimeout(Settings& settings, Text text) {
  settings.spec.learns_hang_timeout = IsAuto(text);
  if (IsAuto(text)) return Set(settings.spec.hang_timeout, LearntTimeout::kUsual);
  RANKRUN_ASSIGN(const Duration timeout, ParseDuration(text));
  if (timeout > 0s && timeout < 1s)
    return Fail("{} is shorter than ranks are sampled; use 1s or more", Quoted(text));
  return Set(settings.spec.hang_timeout, timeout);
}

Status SetDryRun(Settings& settings, Text text) {
  if (ToLower(Trim(text)) == "yaml") return Set(settings.dry_run, DryRun::kJobFile);
  const Result<bool> on = ParseSwitch(text);
  if (!on) return Fail("{} is not a choice; write --dry-run or --dry-run=yaml", Quoted(text));
  return Set(settings.dry_run, *on ? DryRun::kSettings : DryRun::kNo);
}

Status Ignore(Settings& /*settings*/, Text /*text*/) { return kOk; }

constexpr unsigned kShared = Option::kTorchrun | Option::kPet;
constexpr unsigned kRanks = kShared | Option::kRanksOnly;
constexpr unsigned kOrEmpty = Option::kMayBeEmpty;
constexpr unsigned kOrUnset = Option::kEmptyIsUnset;
constexpr unsigned kList = Option::kList;
constexpr unsigned kMap = Option::kMap;
constexpr unsigned kAction = Option::kNoVariable | Option::kNotInFiles;
constexpr int kMostRestarts = 1'000'000'000;

constexpr Text kWhat = "What to run";
constexpr Text kRendezvous = "Nodes and rendezvous";
constexpr Text kStopping = "Stopping and restarting";
constexpr Text kMemory = "Memory";
constexpr Text kCleanup = "Cleaning up";
constexpr Text kOutput = "Output";
constexpr Text kChecks = "Checking nodes";
constexpr Text kSlurm = "Slurm";
constexpr Text kGeneral = "General";
constexpr Text kCompatible = "Accepted for torchrun's sake";

// clang-format off
constexpr Option kOptions[] = {
    {kWhat, "nproc-per-node", "N", "Ranks on this node: a number, or gpu, cpu, xpu or auto (default 1)", kRanks,
     [](Settings& s, Text v) { return Set(s.ranks, ParseRankCount(v)); }},
    {kWhat, "module", "", "Run SCRIPT as a module, like python -m", kRanks,
     [](Settings& s, Text v) { return Set(s.module, ParseSwitch(v)); }, 'm'},
    {kWhat, "no-python", "", "Execute SCRIPT directly", kRanks,
     [](Settings& s, Text v) { return Set(s.no_python, ParseSwitch(v)); }},
    {kWhat, "run-path", "", "Run SCRIPT through runpy.run_path", kRanks,
     [](Settings& s, Text v) { return Set(s.run_path, ParseSwitch(v)); }},
    {kWhat, "use-env", "", "Do not pass --local-rank=N to the script", Option::kTorchrun | Option::kLaunchOnly,
     [](Settings& s, Text v) { return Set(s.use_env, ParseSwitch(v)); }},
    {kWhat, "underscore-local-rank", "", "Pass --local_rank=N, as torch 1.x did", Option::kLaunchOnly,
     [](Settings& s, Text v) { return Set(s.underscore_local_rank, ParseSwitch(v)); }},
    {kWhat, "preload", "MODULES", "Import these once, and fork every rank and restart from that; auto learns them", Option::kRepeats | kList | kOrEmpty,
     [](Settings& s, Text v) -> Status {
       RANKRUN_ASSIGN(const std::vector<std::string> modules, ParseModules(v));
       s.spec.preload.insert(s.spec.preload.end(), modules.begin(), modules.end());
       return kOk;
     }},
    {kWhat, "role", "NAME", "The ranks' ROLE_NAME (default: default)", kRanks | kOrEmpty,
     [](Settings& s, Text v) { return Set(s.spec.role, v); }},
    {kWhat, "virtual-local-rank", "", "Show each rank only its own GPU, with LOCAL_RANK=0", kRanks,
     [](Settings& s, Text v) { return Set(s.virtual_local_rank, ParseSwitch(v)); }},
    {kWhat, "numa-binding", "node|socket|exclusive|core-complex", "Bind each rank to CPUs near its GPU",
     Option::kTorchrun | Option::kRanksOnly,
     [](Settings& s, Text v) {
       return Set(s.numa_binding, ParseEnum<NumaBinding>(v, {"node", "socket", "exclusive", "core-complex"}));
     }},

    {kRendezvous, "nnodes", "N", "Number of nodes, or MIN:MAX for a job that goes on as they come and go (default 1)", kRanks,
     [](Settings& s, Text v) { return Set(s.nodes, ParseNodeRange(v)); }},
    {kRendezvous, "standalone", "", "One node, on a free port; the default without an endpoint or port", kRanks,
     [](Settings& s, Text v) { return Set(s.standalone, ParseSwitch(v)); }},
    {kRendezvous, "node-rank", "N", "This node's number; needed with static rendezvous, and honoured with the others", kRanks,
     [](Settings& s, Text v) { return Set(s.node_rank, ParseInteger(v, 0, 65535)); }},
    {kRendezvous, "master-addr", "HOST", "Address of node 0 (default 127.0.0.1)", kRanks,
     [](Settings& s, Text v) { return Set(s.master_addr, ParseHost(v)); }},
    {kRendezvous, "master-port", "PORT", "The one port that static rendezvous uses, on node 0 (default 29500)", kRanks,
     [](Settings& s, Text v) { return Set(s.master_port, ParseInteger(v, 0, 65535)); }},
    {kRendezvous, "local-addr", "HOST", "The address by which this node is reached", kRanks | kOrUnset,
     [](Settings& s, Text v) { return Set(s.local_addr, ParseHost(v)); }},
    {kRendezvous, "rdzv-backend", "static|c10d|etcd|etcd-v2", "How nodes meet (default static)", kRanks,
     [](Settings& s, Text v) { return Set(s.backend, ParseBuiltIn(v, {"static", "c10d", "etcd", "etcd-v2"})); }},
    {kRendezvous, "rdzv-endpoint", "HOST:PORT", "Where nodes meet", kRanks | kOrUnset,
     [](Settings& s, Text v) { return Set(s.endpoint_text, v); }},
    {kRendezvous, "rdzv-id", "ID", "The job's name, and its TORCHELASTIC_RUN_ID", kRanks | kOrUnset,
     [](Settings& s, Text v) { return Set(s.rendezvous_id, v); }},
    {kRendezvous, "rdzv-conf", "KEY=VALUE,...", "Rendezvous settings", kRanks | kOrEmpty | kMap,
     [](Settings& s, Text v) { return Set(s.rendezvous_conf, ParseRendezvousConf(v, s.standalone ? "c10d" : s.backend, s.warnings)); }},
    {kRendezvous, "store-host", "launcher|rank0", "Who serves the ranks' store; use rank0 if the script sets its own port",
     Option::kRanksOnly,
     [](Settings& s, Text v) { return Set(s.store_on_rank0, ParseEnum<bool>(v, {"launcher", "rank0"})); }},
    {kRendezvous, "arrival-warning", "DURATION", "Name the ranks that keep others waiting this long to start (default 30s; 0: never)",
     Option::kRanksOnly, [](Settings& s, Text v) { return Set(s.spec.arrival_warning, ParseDuration(v)); }},

    {kStopping, "unattended", "", "For a run that nobody watches: restart as the cause calls for, warm, and outlast hangs and leaks", 0,
     [](Settings& s, Text v) { return Set(s.spec.rules.is_unattended, ParseSwitch(v)); }},
    {kStopping, "resume-args", "TEXT", "More arguments for the script once it has a save; {last_save} is its path", Option::kTakesFlags,
     SetResumeArguments},
    {kStopping, "notify", "COMMAND", "Run this shell command, with the block on stdin, when the job ends, restarts or stalls", 0,
     [](Settings& s, Text v) { return Set(s.spec.notify_command, v); }},
    {kStopping, "max-restarts", "N", "Restart all ranks after a failure, this many times (default 0; with --unattended, 5 in a row)", kShared,
     [](Settings& s, Text v) { return Set(s.spec.rules.max_restarts, ParseLimit(v, 0, kMostRestarts)); }},
    {kStopping, "no-retry-codes", "CODES", "Exit statuses that are not worth a restart, such as 2,64-78", kList,
     [](Settings& s, Text v) { return Set(s.spec.rules.no_retry_codes, ParseIntegerSet(v, 1, 255)); }},
    {kStopping, "max-backoff", "DURATION", "Longest pause between attempts that keep failing quickly (default 15s)", 0,
     [](Settings& s, Text v) { return Set(s.spec.rules.max_backoff, ParseDuration(v)); }},
    {kStopping, "shutdown-timeout", "DURATION", "Time between a stop signal and SIGKILL (default 30s)", kShared,
     [](Settings& s, Text v) { return Set(s.spec.rules.shutdown_timeout, ParseTimeout(v)); }, 0,
     "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"},
    {kStopping, "kill-timeout", "DURATION", "How long to wait for a process that outlasts SIGKILL (default 30s)", 0,
     SetKillTimeout, 0, "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT"},
    {kStopping, "stop-scope", "tree|rank", "Signal a rank's helpers with it (default), or only once it has exited", 0,
     [](Settings& s, Text v) { return Set(s.spec.rules.stop_scope, ParseEnum<StopScope>(v, {"tree", "rank"})); }},
    {kStopping, "hang-timeout", "DURATION", "Treat a job that makes no progress for this long as hung; auto learns it (default 0: never)", 0, SetHangTimeout},
    {kStopping, "stall-warning", "DURATION", "Say who waits for whom in a collective after at least this long (default 1m; 0: never)", 0,
     [](Settings& s, Text v) { return Set(s.spec.stall_warning, ParseDuration(v)); }},
    {kStopping, "linger", "DURATION", "Time that idle helpers get after all ranks exit 0 (default 5s)", 0,
     [](Settings& s, Text v) { return Set(s.spec.rules.linger, ParseDuration(v)); }},
    {kStopping, "signals-to-handle", "SIGNALS", "Signals that stop the job, besides TERM, INT, HUP and QUIT",
     kShared | kOrEmpty | kList, SetStopSignals},

    {kMemory, "max-rss", "SIZE", "RAM for each rank's whole tree: 40G, 80% of its share, or per rank 0:60G,40G", kMap,
     [](Settings& s, Text v) { return Set(s.spec.memory.max_rss, ParseBudgets(v)); }},
    {kMemory, "max-vram", "SIZE", "Like --max-rss, for GPU memory; a percentage is of the rank's GPU", kMap,
     [](Settings& s, Text v) { return Set(s.spec.memory.max_vram, ParseBudgets(v)); }},
    {kMemory, "on-budget", "stop|warn", "Stop a rank that goes over its budget (default), or only report it", 0,
     [](Settings& s, Text v) { return Set(s.spec.memory.enforces, ParseEnum<bool>(v, {"warn", "stop"})); }},
    {kMemory, "min-free-mem", "SIZE", "Stop the largest rank when the node has less than this left; 0 turns that off", 0,
     [](Settings& s, Text v) { return Set(s.spec.memory.min_free, ParseAmount(v)); }},
    {kMemory, "renew-loaders-at", "PERCENT", "At this share of a rank's memory, replace the loader workers that have grown", 0,
     [](Settings& s, Text v) { return Set(s.spec.memory.renew_share, ParseShareOrOff(v)); }},
    {kMemory, "checkpoint-dir", "FOLDER", "Where the job saves; rankrun then recycles after a save, and lets saves finish", 0,
     SetCheckpointFolder},
    {kMemory, "recycle-at", "PERCENT", "Restart the ranks from a checkpoint at this share of a budget; auto: before memory runs out", 0,
     SetRecycleShare},
    {kMemory, "checkpoint-signal", "SIGNAL", "Tells ranks to save and exit for a recycle (default USR1)", 0,
     SetCheckpointSignal},
    {kMemory, "checkpoint-timeout", "DURATION", "Time that they get for it (default 5min)", 0,
     [](Settings& s, Text v) { return Set(s.spec.rules.checkpoint_timeout, ParseDuration(v)); }},
    {kMemory, "recycle-min-uptime", "DURATION", "Give up if attempts keep being recycled sooner (default 5min; 0: never)", 0,
     [](Settings& s, Text v) { return Set(s.spec.rules.recycle_min_uptime, ParseDuration(v)); }},
    {kMemory, "per-rank", "", "Hold each rank that the command starts to the budgets, in place of the whole", Option::kExecOnly,
     [](Settings& s, Text v) { return Set(s.spec.memory.per_inner_rank, ParseSwitch(v)); }},
    {kMemory, "no-cgroup", "", "Do not back --max-rss with a delegated cgroup", 0,
     [](Settings& s, Text v) { return Set(s.spec.memory.uses_cgroup, ParseNegatedSwitch(v)); }},

    {kCleanup, "keep-shm", "GLOB", "Shared memory and semaphores to leave in place; may be repeated", Option::kRepeats | kList,
     [](Settings& s, Text v) -> Status {
       for (const std::string& pattern : ParseSubstrings(v)) s.spec.keep_patterns.emplace_back(Trim(pattern));
       return kOk;
     }},
    {kCleanup, "leave-running", "GLOB", "Shared daemons, such as 'tmux*', to neither charge nor end; may be repeated", Option::kRepeats | kList,
     [](Settings& s, Text v) -> Status {
       for (const std::string& pattern : ParseSubstrings(v)) s.spec.leave_running.emplace_back(Trim(pattern));
       return kOk;
     }},
    {kCleanup, "no-journal", "", "Preload nothing into ranks; most leaked shared memory then stays", 0,
     [](Settings& s, Text v) { return Set(s.spec.uses_journal, ParseNegatedSwitch(v)); }},
    {kCleanup, "isolate", "", "Run in private PID, IPC and /dev/shm namespaces, which the kernel frees", 0,
     [](Settings& s, Text v) { return Set(s.spec.isolate, ParseSwitch(v)); }},

    {kOutput, "log-dir", "FOLDER", "Keep logs and error files here", kShared | kOrUnset, SetLogFolder},
    {kOutput, "redirects", "STREAMS", "Send to log files: 1 stdout, 2 stderr, 3 both, or per rank 0:1,1:3", kShared | kMap,
     [](Settings& s, Text v) { return Set(s.spec.logs.redirects, ParseStreamChoice(v)); }, 'r'},
    {kOutput, "tee", "STREAMS", "Send to log files and, with a prefix, to the console", kShared | kMap,
     [](Settings& s, Text v) { return Set(s.spec.logs.tee, ParseStreamChoice(v)); }, 't'},
    {kOutput, "merge-output", "", "Print a line that several ranks write only once, as [0-7] ...", Option::kRanksOnly,
     [](Settings& s, Text v) { return Set(s.spec.logs.merges, ParseSwitch(v)); }},
    {kOutput, "log-line-prefix-template", "TEXT", "Prefix, from ${rank} ${local_rank} ${role_name} ${hostname}",
     kShared | kOrEmpty, [](Settings& s, Text v) { return Set(s.spec.logs.prefix_template, v); }, 0,
     "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"},
    {kOutput, "local-ranks-filter", "RANKS", "Show only these local ranks on the console", kRanks | kOrEmpty | kList,
     [](Settings& s, Text v) { return Set(s.spec.logs.shown_ranks, v == "-1" ? std::set{-1} : ParseIntegerSet(v, 0, kMostLocalRanks - 1)); }},
    {kOutput, "duplicate-stdout-filters", "TEXTS", "Copy teed lines with any of these to filtered_stdout.log",
     kShared | kOrEmpty | kList, [](Settings& s, Text v) { return Set(s.spec.logs.duplicate_filters.out, ParseSubstrings(v)); }},
    {kOutput, "duplicate-stderr-filters", "TEXTS", "The same for filtered_stderr.log", kShared | kOrEmpty | kList,
     [](Settings& s, Text v) { return Set(s.spec.logs.duplicate_filters.err, ParseSubstrings(v)); }},
    {kOutput, "event-log-handler", "null|console", "With console, print a JSON line at each start and stop, and at the end", kShared,
     [](Settings& s, Text v) -> Status {
       RANKRUN_ASSIGN(const std::string handler, ParseBuiltIn(v, {"null", "console"}));
       return Set(s.spec.logs.prints_events, handler == "console");
     }},
    {kOutput, "report", "FILE", "Write the job's outcome here as JSON", 0, SetReportPath},
    {kOutput, "no-history", "", "Keep nothing of this run for rankrun history and rankrun logs", 0,
     [](Settings& s, Text v) { return Set(s.spec.keeps_history, ParseNegatedSwitch(v)); }},
    {kOutput, "metrics-port", "[ADDRESS:]PORT", "Serve Prometheus metrics and /health; on loopback unless an address is given", 0,
     [](Settings& s, Text v) { return Set(s.spec.metrics, ParseListenAddress(v)); }},
    {kOutput, "pdb", "", "Open a debugger in the first rank that raises, and hold the others meanwhile", 0,
     [](Settings& s, Text v) { return Set(s.spec.debugs, ParseSwitch(v)); }},
    {kOutput, "no-python-hook", "", "Run no agent in Python; tracebacks then need @record", 0,
     [](Settings& s, Text v) { return Set(s.spec.uses_agent, ParseNegatedSwitch(v)); }},

    {kChecks, "preflight", "", "First test every rank's GPU memory, and an NCCL all-reduce across the job", Option::kRanksOnly,
     [](Settings& s, Text v) { return Set(s.preflight, ParseSwitch(v)); }},
    {kChecks, "preflight-command", "COMMAND", "First run this shell command as every rank; all must exit 0", 0,
     [](Settings& s, Text v) { return Set(s.preflight_command, v); }},
    {kChecks, "preflight-timeout", "DURATION", "Time for those checks (default 5min)", 0,
     [](Settings& s, Text v) { return Set(s.spec.preflight_timeout, ParsePositiveDuration(v)); }},

    {kSlurm, "requeue", "", "Requeue the batch job once it has saved after a warning signal, or without a bad node", 0,
     [](Settings& s, Text v) { return Set(s.spec.rules.requeues, ParseSwitch(v)); }},
    {kSlurm, "max-requeues", "N", "At most this many times (default 10)", 0,
     [](Settings& s, Text v) { return Set(s.max_requeues, ParseInteger(v, 0, kMostRestarts)); }},
    {kSlurm, "slurm-ranks", "", "Set RANK, WORLD_SIZE, MASTER_ADDR and the like from the Slurm task", Option::kExecOnly,
     [](Settings& s, Text v) { return Set(s.slurm_ranks, ParseSwitch(v)); }},
    {kSlurm, "no-slurm", "", "Take no setting from Slurm's variables", 0,
     [](Settings& s, Text v) { return Set(s.follows_slurm, ParseNegatedSwitch(v)); }},

    {kGeneral, "config", "FILE", "Read flags, script, arguments and variables from this YAML file", Option::kNotInFiles, Ignore},
    {kGeneral, "dry-run", "", "Show the commands, variables and settings, and start nothing; --dry-run=yaml prints a job file",
     Option::kMayHaveValue, SetDryRun},
    {kGeneral, "print-completion", "bash|zsh|tcsh", "Print a shell completion script", Option::kTorchrun | kAction, Ignore},
    {kGeneral, "print-schema", "", "Print the JSON schema of job files", kAction, Ignore},
    {kGeneral, "print-manual", "", "Print the man page", kAction, Ignore},
    {kGeneral, "version", "", "Print the version", kAction, Ignore},
    {kGeneral, "help", "", "Print this help", Option::kTorchrun | kAction, Ignore, 'h'},

    {kCompatible, "monitor-interval", "SECONDS", "No effect: rankrun sees an exit at once", kShared,
     [](Settings& /*s*/, Text v) -> Status {
       RANKRUN_TRY(ParsePositiveDuration(v));
       return kOk;
     }},
    {kCompatible, "start-method", "spawn|fork|forkserver", "No effect: every rank is a new process", kRanks,
     [](Settings& /*s*/, Text v) -> Status {
       RANKRUN_TRY(ParseChoice(v, {"spawn", "fork", "forkserver"}));
       return kOk;
     }},
    {kCompatible, "logs-specs", "NAME", "No effect: rankrun loads no Python plug-ins",
     Option::kTorchrun | Option::kRanksOnly,
     [](Settings& s, Text v) { return Set(s.logs_specs, v); }},
};
// clang-format on

}  // namespace

bool Option::AppliesTo(Mode mode) const {
  if (Has(kLaunchOnly)) return mode == Mode::kLaunch;
  if (Has(kExecOnly)) return mode == Mode::kExec;
  return !Has(kRanksOnly) || mode != Mode::kExec;
}

const char* Option::WhyNotHere() const {
  if (Has(kLaunchOnly)) return "belongs to `rankrun launch`; leave it out, or put launch first";
  if (Has(kExecOnly)) return "belongs to `rankrun exec`; leave it out, or put exec first";
  return "is not for `rankrun exec`, which starts no ranks; leave out one of them";
}

std::vector<std::string> Option::Spellings() const {
  if (!Contains(name, "-")) return {flag()};
  return {flag(), "--" + ReplaceAll(name, "-", "_")};
}

std::vector<std::string> Option::Variables(Mode mode) const {
  const std::string suffix = ToUpper(ReplaceAll(name, "-", "_"));
  std::vector<std::string> variables;
  if (!Has(kNoVariable)) variables.push_back("RANKRUN_" + suffix);
  // Under `exec` the PET_ variables are meant for a launcher inside the command.
  if (Has(kPet) && mode != Mode::kExec) variables.push_back("PET_" + suffix);
  if (!torch_variable.empty()) variables.emplace_back(torch_variable);
  return variables;
}

std::vector<std::string> Option::Choices() const {
  if (!Contains(value_name, "|")) return {};
  const std::vector<std::string_view> words = Split(value_name, '|');
  return {words.begin(), words.end()};
}

std::span<const Option> AllOptions() { return kOptions; }

}  // namespace rankrun
