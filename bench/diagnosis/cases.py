"""The jobs of the benchmark, and what a launcher should say about each."""

from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto


class Start(Enum):
    """Who starts the ranks. All but the first run under `rankrun exec`."""

    LAUNCHER = auto()
    SCRIPT = auto()
    ACCELERATE = auto()
    TORCHRUN = auto()


@dataclass(frozen=True)
class Setup:
    name: str
    script: str
    start: Start
    on_gpus: bool = False  # simulated ones, with the CUDA build of PyTorch


@dataclass(frozen=True)
class Cause:
    pattern: str
    # Errors that are true of this job but do not explain it. Showing them is silent, not wrong.
    symptoms: str | None = None
    live: str = ""  # what only a launcher can add, and a log cannot tell
    classes: tuple[str, ...] = ()  # if given, any other but "unknown" is wrong


@dataclass(frozen=True)
class Case:
    setup: Setup
    title: str
    bug: str = ""  # FUNCTION@PLACE, of jobs/bugs.py
    rank: int | None = None  # the rank that has it; None means all, and any may be named
    cause: Cause | None = None  # None for a healthy job
    _: KW_ONLY
    ranks: int = 2
    options: str = ""  # for the script
    flags: str = ""  # for rankrun
    env: dict[str, str] = field(default_factory=dict)
    # The group's. Short where a job runs into it; otherwise a busy machine must not reach it.
    timeout: int = 300
    small_folder: str = ""  # gets a file system of 64 KiB
    may_succeed: bool = False  # making the job work is as good as explaining it
    nodes: int = 1  # each with `ranks` ranks
    has_culprit: bool = True  # if not, the ranks disagree, and naming any of them is wrong
    is_slow: bool = False  # the job succeeds, and a notice must name the rank and the cause
    grows: str = ""  # for a leak, what each `grows` line must begin with

    @property
    def name(self) -> str:
        return f"{self.setup.name}-{self.title}"


DDP = Setup("ddp", "train_ddp.py", Start.LAUNCHER)
SPAWN = Setup("spawn", "train_spawn.py", Start.SCRIPT)
NESTED = Setup("nested", "train_ddp.py", Start.TORCHRUN)
TRAINER = Setup("trainer", "train_trainer.py", Start.LAUNCHER)
LIGHTNING = Setup("lightning", "train_lightning.py", Start.SCRIPT)
ACCELERATE = Setup("accelerate", "train_accelerate.py", Start.ACCELERATE)
LOOP = Setup("leak", "leaks.py", Start.LAUNCHER)
FRAMEWORK = Setup("leak", "leaks_in_frameworks.py", Start.LAUNCHER)

# No pattern may match a name or a source line of the jobs, because tracebacks show those.
KEY = Cause(r"KeyError: 'target'")
FILE = Cause(r"FileNotFoundError: .*vocabulary\.json")
MODULE = Cause(r"No module named 'fused_kernels'")
SHAPE = Cause(r"shapes cannot be multiplied")
LABEL = Cause(r"Target 99 is out of bounds")
ASSERT = Cause(r"AssertionError: the features are not finite")
ZERO = Cause(r"ZeroDivisionError")
PICKLE = Cause(r"cannot pickle '_thread\.lock'")
WORKER_GONE = r"DataLoader worker|Empty|ConnectionResetError|EOFError|FileNotFoundError"
SEGFAULT = Cause(r"SIGSEGV|[Ss]egmentation fault|code -11\b", WORKER_GONE)
ABORT = Cause(r"SIGABRT|Aborted|code -6\b")
KILL = Cause(r"SIGKILL|signal: Killed|code -9\b", WORKER_GONE)
EXIT_0 = Cause(r"\b(exited|exited with|status|code) 0\b|\b(left|exited|ended) (too )?early")
BUDGET = Cause(r"memory budget")
NO_SPACE = r"No space left|\b(is|was) full\b|out of (disk )?space"
DISK = Cause(NO_SPACE, r"unexpected pos|file write failed|iostream error")
SHM = Cause(rf"(?s)(?=.*(/dev/shm|shared memory)).*({NO_SPACE})", rf"{WORKER_GONE}|SIGBUS")
WAITED = r"(?i)timed? ?out|DistStoreError|DistNetworkError"
SAME_RANK = Cause(r"(?i)\b(same|one) (rank|number)|duplicate|twice|\bboth\b.*\brank", WAITED)
WORLD_SIZE = Cause(r"(?i)world.size\b[^\n)]*\b4\b(?!\))|\b4 ranks", WAITED)
PORT = Cause(r"MASTER_PORT|--store-host|(another|different|its own) port", WAITED)
REGROUP = Cause(
    r"--store-host|group.*\b(twice|again|second time|more than once)",
    rf"{WAITED}|connectFullMesh|Connection refused",
)

FORK, SPAWNED, SERVED = "--workers fork", "--workers spawn", "--workers forkserver"
DESTROY, LOG, RECORD = "--on-error destroy", "--on-error log", "--on-error record"
EACH, WHOLE = "--max-rss 900M --per-rank", "--max-rss 1600M"

BUGGY = [
    Case(DDP, "key-error", "missing_key@step", 1, KEY),
    Case(DDP, "shape", "wrong_shape@step", 2, SHAPE, ranks=3),
    Case(DDP, "import", "missing_module@start", 1, MODULE),
    Case(DDP, "file-before-init", "missing_file@init", 0, FILE),
    Case(DDP, "error-at-exit", "empty_mean@exit", 1, ZERO),
    Case(DDP, "finally-destroy", "not_finite@step", 1, ASSERT, options=DESTROY),
    Case(DDP, "log-and-exit", "empty_mean@evaluate", 1, ZERO, options=LOG, ranks=3),
    Case(DDP, "recorded", "missing_key@step", 1, KEY, options=RECORD),
    Case(DDP, "segfault", "null_pointer@step", 1, SEGFAULT),
    Case(DDP, "sigkill", "killed@step", 0, KILL),
    Case(DDP, "loader-error", "missing_file@sample", 1, FILE, options=SPAWNED),
    Case(DDP, "loader-segfault", "null_pointer@sample", 1, SEGFAULT, options=FORK),
    Case(DDP, "loader-sigkill", "killed@sample", 0, KILL, options=SERVED),
    Case(DDP, "small-shm", "huge_sample@sample", None, SHM, options=FORK, small_folder="/dev/shm"),
    Case(DDP, "leak", "leak@step", 1, BUDGET, flags="--max-rss 900M"),
    Case(DDP, "full-disk", "", 0, DISK, small_folder="checkpoints"),
    Case(DDP, "stuck-handler", "stuck_handler@step", 1, KEY),
    Case(DDP, "stuck-thread", "stuck_thread@step", 0, KEY, timeout=10),
    Case(DDP, "exits-early", "out_of_data@step", 1, EXIT_0),
    Case(DDP, "same-rank", "rank_from_slurm@init", None, SAME_RANK, timeout=10),
    Case(DDP, "world-size", "four_gpus@init", None, WORLD_SIZE, timeout=10),
    Case(DDP, "own-port", "own_address@init", None, PORT, timeout=10, may_succeed=True),
    Case(DDP, "group-again", "sweep@init", None, REGROUP, timeout=10, may_succeed=True),
    Case(SPAWN, "key-error", "missing_key@step", 1, KEY),
    Case(SPAWN, "finally-destroy", "wrong_label@sample", 2, LABEL, options=DESTROY, ranks=3),
    Case(SPAWN, "log-and-exit", "wrong_shape@evaluate", 1, SHAPE, options=LOG),
    Case(SPAWN, "abort", "native_check@step", 0, ABORT),
    Case(SPAWN, "loader-segfault", "null_pointer@sample", 1, SEGFAULT, options=FORK),
    Case(SPAWN, "leak-per-rank", "leak@step", 1, BUDGET, flags=EACH),
    Case(NESTED, "assert", "not_finite@step", 1, ASSERT),
    Case(NESTED, "segfault", "null_pointer@evaluate", 2, SEGFAULT, ranks=3),
    Case(NESTED, "leak", "leak@step", 1, BUDGET, flags=WHOLE),
    Case(TRAINER, "shape", "wrong_shape@step", 1, SHAPE),
    Case(TRAINER, "evaluation", "empty_mean@evaluate", 0, ZERO),
    Case(TRAINER, "recorded", "wrong_label@sample", 1, LABEL, options=RECORD),
    Case(TRAINER, "loader-error", "missing_key@sample", 1, KEY, options=FORK),
    Case(TRAINER, "abort", "native_check@step", 1, ABORT),
    Case(TRAINER, "full-disk", "", 0, DISK, small_folder="checkpoints"),
    Case(TRAINER, "stuck-thread", "stuck_thread@step", 1, KEY),
    Case(LIGHTNING, "key-error", "missing_key@step", 1, KEY),
    Case(LIGHTNING, "first-rank", "wrong_shape@step", 0, SHAPE),
    Case(LIGHTNING, "file-at-start", "missing_file@start", 1, FILE),
    Case(LIGHTNING, "validation", "not_finite@evaluate", 2, ASSERT, ranks=3),
    Case(LIGHTNING, "segfault", "null_pointer@step", 1, SEGFAULT),
    Case(LIGHTNING, "sigkill", "killed@step", 1, KILL),
    Case(LIGHTNING, "loader-segfault", "null_pointer@sample", 1, SEGFAULT, options=FORK),
    Case(LIGHTNING, "leak", "leak@step", 1, BUDGET, flags=WHOLE),
    Case(LIGHTNING, "leak-per-rank", "leak@step", 1, BUDGET, flags=EACH),
    Case(LIGHTNING, "full-disk", "", 0, DISK, small_folder="checkpoints"),
    Case(LIGHTNING, "stuck-handler", "stuck_handler@step", 1, KEY),
    Case(ACCELERATE, "key-error", "missing_key@step", 1, KEY),
    Case(ACCELERATE, "log-and-exit", "wrong_label@sample", 0, LABEL, options=LOG),
    Case(ACCELERATE, "saving", "unpicklable@save", 1, PICKLE),
    Case(ACCELERATE, "loader-error", "missing_file@sample", 1, FILE, options=FORK),
    Case(ACCELERATE, "sigkill", "killed@evaluate", 1, KILL),
    Case(ACCELERATE, "leak-per-rank", "leak@step", 0, BUDGET, flags=EACH),
    Case(ACCELERATE, "full-disk", "", 0, DISK, small_folder="checkpoints"),
    Case(ACCELERATE, "exits-early", "out_of_data@step", 1, EXIT_0),
]

# Every job trains, evaluates and saves.
HEALTHY = [
    Case(DDP, "healthy", ranks=3),
    Case(DDP, "healthy-fork", options=FORK),
    Case(DDP, "healthy-spawn", options=SPAWNED),
    Case(DDP, "healthy-forkserver", options=SERVED),
    Case(DDP, "healthy-caught-in-loader", "caught_exception@sample", 1, options=FORK),
    Case(DDP, "healthy-failing-helper", "failing_helper@start"),
    Case(DDP, "healthy-failing-thread", "failing_thread@step", 1),
    Case(DDP, "healthy-slow-exit", "slow_handler@start", 0),
    Case(DDP, "healthy-exit-in-handler", "exit_in_handler@exit", 1),
    Case(SPAWN, "healthy"),
    Case(SPAWN, "healthy-pool", "pool@start", options=DESTROY),
    Case(NESTED, "healthy-crashing-probe", "crashing_probe@start", 1),
    Case(TRAINER, "healthy"),
    Case(TRAINER, "healthy-pool", "pool@start", options=FORK),
    Case(LIGHTNING, "healthy"),
    Case(LIGHTNING, "healthy-failing-helper", "failing_helper@save", options=FORK),
    Case(LIGHTNING, "healthy-budget", flags="--max-rss 2G --per-rank"),
    Case(ACCELERATE, "healthy"),
    Case(ACCELERATE, "healthy-caught", "caught_exception@step", 1, options=FORK),
    Case(ACCELERATE, "healthy-slow-exit", "slow_handler@start", 1),
]


def _leak(function: str, grows: str, budget: str = "600M", setup: Setup = LOOP) -> Case:
    title, flags = function.replace("_", "-"), f"--max-rss {budget}"
    return Case(setup, title, function, 0, BUDGET, ranks=1, flags=flags, grows=grows)


LEAKS = [
    _leak("losses_with_graphs", r"val_losses, a list .*with their graph"),
    _leak("running_total", r"total, a Tensor .*chain"),
    _leak("meter", r'meters\["loss"\]\.sum, a Tensor in AverageMeter'),
    _leak("history_by_name", r'history\["logits"\], a list'),
    _leak("views_of_outputs", r"first_tokens, a list"),
    _leak("concatenation", r"predictions, a Tensor"),
    _leak("forward_hook", r"activations, a list"),
    _leak("replay_buffer", r"player\.replay, a deque in Player"),
    _leak("cached_function", r"attention_mask, a functools cache"),
    _leak("default_argument", r"seen, a list"),
    _leak("slow_consumer", r"uploads\.queue, a deque"),
    _leak("log_buffer", r"transcript, a BytesIO"),
    _leak("buffered_records", r"log\.handlers\S*\.buffer, a list"),
    _leak("metric_never_reset", r"auroc\.preds, a list"),
    _leak("native_library", r"memory outside"),
    _leak("kept_batches", r"inputs, a list .*shared memory"),
    _leak("cache_in_workers", r"dataset\.cache, a dict in CachedClips .*in each worker"),
    _leak("cache_in_spawned_worker", r"dataset\.cache, a dict in CachedClips", "800M"),
    _leak("cache_in_subset", r"\S*dataset\.cache, a dict in CachedClips"),
    _leak("cached_method", r"MemoisedClips\.decode, a functools cache"),
    _leak("slots_filled", r"dataset\.frames, a list in LazyClips"),
    _leak("copied_after_fork", r"dataset\.annotations, .*copies their pages", "540M"),
    _leak("trainer_cache", r"samples\.decoded, a dict in Samples", "900M", FRAMEWORK),
    _leak("trainer_cache_in_workers", r"dataset\.decoded, a dict in Samples", "900M", FRAMEWORK),
    _leak("trainer_callback", r"\S*\.snapshots, a list in Averaging", "900M", FRAMEWORK),
    _leak("lightning_outputs", r"\S*\.step_outputs, a list in Module", "900M", FRAMEWORK),
    _leak("lightning_metric", r"\S*\.spearman\.(preds|target), a list", "900M", FRAMEWORK),
    _leak("accelerate_gather", r"gathered, a list", "700M", FRAMEWORK),
]

CASES = {case.name: case for case in BUGGY + HEALTHY + LEAKS}
