"""Hangs and slow ranks over NCCL, on simulated GPUs."""

import re
from typing import Any

from cases import Case, Cause, Setup, Start
from wait_cases import LOADER, lines_of

TIMED = {"TORCH_NCCL_ENABLE_TIMING": "1"}
WATCHED = "--hang-timeout 10"
RANKS = {"ddp": 3, "mesh": 4, "pipeline": 3}


def setup_of(way: str) -> Setup:
    start = Start.SCRIPT if way == "lightning" else Start.LAUNCHER
    return Setup(f"nccl-{way}", "train_gpu.py", start, on_gpus=True)


def _case(
    way: str, bug: str, rank: int | None, cause: Cause | None, workers: int = 0, **more: Any
) -> Case:
    title = (
        (re.sub("[_@]", "-", bug.removesuffix("@step")) or "healthy")
        + "-timed" * ("env" in more)
        + "-nodes" * ("nodes" in more)
    )
    more.setdefault("ranks", RANKS.get(way, 2))
    options = f"--way={way} --workers={workers}"
    return Case(setup_of(way), title, bug, rank, cause, options=options, **more)


def _absent(way: str, bug: str, rank: int | None, says: str = "", **more: Any) -> Case:
    says = says or rf"rank {rank} is at .*{lines_of(bug.partition('@')[0])}"
    return _case(
        way, bug, rank, Cause(says, "SIGABRT"), timeout=300 if "flags" in more else 15, **more
    )


def _no_culprit(way: str, bug: str, rank: int | None, says: str, **more: Any) -> Case:
    return _absent(way, bug, rank, says, has_culprit=False, **more)


def _lone(way: str, bug: str, call: str, **more: Any) -> Case:
    why = "different (calls|sizes)|order or number differs"
    says = rf"(?s)rank 0 waited \S+ s in {call} [^\n]*\({lines_of(bug.partition('@')[0])}.*({why})"
    return _no_culprit(way, bug, 0, says, **more)


def _slow(way: str, bug: str, rank: int, says: str = "", **more: Any) -> Case:
    return _case(
        way, bug, rank, Cause(says or lines_of(bug.partition("@")[0])), is_slow=True, **more
    )


LATE_GPU = "(?s)unfinished work on GPU 1.*its GPU has not reached it"
UNDECIDED = "TORCH_NCCL_ENABLE_TIMING=1 would tell"
HANGS = [
    _absent("ddp", "deadlock@step", 1),
    _absent("ddp", "deadlock@start", 0),
    _absent("ddp", "dead_mount@sample", 2, workers=1, flags=WATCHED),
    _absent("ddp", "deadlock@log", 3, ranks=2, nodes=2, flags=WATCHED),
    _absent("ddp", "holds_the_gil@step", 0),
    _absent("ddp", "stopped@step", 1, "rank 1 shows no stack: it is stopped", flags=WATCHED),
    _absent("ddp", "leaves_early@step", 1, "came to its end before", flags="--hang-timeout 1h"),
    _absent(
        "ddp",
        "peers_keep_the_gil@step",
        None,
        rf"rank 2 is at {lines_of('deadlock')}",
        flags=WATCHED,
    ),
    _absent("ddp", "endless_kernel_and_sync@step", 1, flags=WATCHED),
    _absent("ddp", "endless_kernel@step", 1, LATE_GPU, env=TIMED),
    _no_culprit("ddp", "endless_kernel@step", 1, UNDECIDED, flags=WATCHED),
    _lone("ddp", "lone_barrier@step", "barrier"),
    _no_culprit(
        "ddp",
        "uneven_sizes@step",
        None,
        rf"of 4,113 float32 \({lines_of('uneven_sizes')}",
        flags="--hang-timeout 1h",
    ),
    _no_culprit(
        "ddp",
        "crossed_groups@step",
        None,
        rf"(?s){lines_of('crossed_groups')}.*order or number differs",
        flags=WATCHED,
    ),
    _absent("fsdp2", "endless_kernel@step", 1, LATE_GPU, env=TIMED, flags=WATCHED),
    _no_culprit("fsdp2", "endless_kernel@step", 1, UNDECIDED, flags=WATCHED),
    _absent("fsdp2", "stuck_helper@log", 0),
    _lone("fsdp2", "lone_all_gather@step", "all_gather", flags=WATCHED),
    _absent("mesh", "deadlock@step", 3, flags=WATCHED),
    _absent("mesh", "dead_mount@sample", 0, ranks=2, nodes=2),
    _absent("mesh", "endless_kernel@step", 1, LATE_GPU, env=TIMED, flags=WATCHED),
    _no_culprit("mesh", "endless_kernel@step", 1, UNDECIDED, flags=WATCHED),
    _absent("pipeline", "deadlock@step", 0, flags=WATCHED),
    _absent("pipeline", "deadlock@forward", 2),
    _lone("trainer", "lone_all_gather@forward", "all_gather"),
    _absent("trainer", "dead_mount@sample", 1, workers=1, flags=WATCHED),
    _absent("trainer", "endless_loop@forward", 0),
    _lone("lightning", "lone_synced_log@step", "barrier", flags=WATCHED),
    _absent("lightning", "deadlock@step", 1),
    _absent("lightning", "endless_kernel@step", 1, LATE_GPU, env=TIMED, flags=WATCHED),
]

SLOW_GPU = "GPU 1 comes last"
STRAGGLERS = [
    _slow("ddp", "slow_gpu@step", 1, SLOW_GPU, env=TIMED),
    _slow("ddp", "hot_gpu@step", 2, "(?s)GPU 2 is throttled.*846 MHz, against 1,410.*by heat"),
    _slow("ddp", "prepares_slowly@step", 0),
    _slow("fsdp2", "slow_gpu@step", 1, SLOW_GPU, env=TIMED),
    _slow("fsdp2", "reads_slowly@sample", 0, LOADER),
    _slow("mesh", "hot_gpu@step", 1, f"(?s){SLOW_GPU}.*by heat", env=TIMED),
    _slow("mesh", "prepares_slowly@step", 2, env=TIMED),
    _slow("trainer", "slow_gpu@forward", 1, SLOW_GPU, env=TIMED),
    _slow("trainer", "prepares_slowly@forward", 0),
    _slow("lightning", "slow_gpu@step", 1, SLOW_GPU, env=TIMED),
    _slow("lightning", "reads_slowly@sample", 1, LOADER, workers=1),
]

HEALTHY = [
    *(
        _case(way, "", None, None, env=TIMED, flags=WATCHED)
        for way in ("ddp", "fsdp2", "mesh", "pipeline", "trainer", "lightning")
    ),
    _case("ddp", "reads_the_loss_otherwise@log", 0, None),
    _case("ddp", "works_beside_its_gpu@log", 0, None),
    _case("fsdp2", "slightly_slow_gpu@step", 1, None, env=TIMED),
    _case("fsdp2", "evaluates_on_its_gpu@step", 0, None, flags=WATCHED),
    _case(
        "ddp", "replays_a_graph@step", None, None, env=TIMED, flags=f"{WATCHED} --stall-warning 3"
    ),
    _case("ddp", "builds_under_a_lock@step", None, None, flags=WATCHED),
]

CASES = {case.name: case for case in HANGS + STRAGGLERS + HEALTHY}
