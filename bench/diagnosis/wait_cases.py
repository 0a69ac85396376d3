"""The hangs and stragglers of the benchmark. PyTorch's own timeout ends most hangs."""

import re
from pathlib import Path
from typing import Any

from cases import ACCELERATE, DDP, FORK, LIGHTNING, SPAWN, TRAINER, Case, Cause, Setup, Start

PACED = Setup("paced", "train_paced.py", Start.LAUNCHER)


def lines_of(function: str) -> str:
    """A pattern for FILE:LINE, of any line of its body."""
    for name in ("waits", "gpu_waits"):
        source = (Path(__file__).parent / f"jobs/{name}.py").read_text()
        if found := re.search(rf"^def {function}\(.*\n((?:    .*\n)+)", source, re.MULTILINE):
            first = source.count("\n", 0, found.start(1)) + 1
            numbers = range(first, first + found[1].count("\n"))
            return rf"\b{name}\.py:({'|'.join(map(str, numbers))})\b"
    raise KeyError(function)


def _hang(setup: Setup, bug: str, rank: int, says: str = "", **more: Any) -> Case:
    function = bug.partition("@")[0]
    cause = Cause(says or rf"rank {rank} is at .*{lines_of(function)}", r"(?i)timed out|SIGTERM")
    title = "hang-" + function.replace("_", "-") + "-nodes" * ("nodes" in more)
    flags = "--hang-timeout 15" if setup is TRAINER else ""  # it ignores ddp_timeout on a CPU
    return Case(setup, title, bug, rank, cause, timeout=15, flags=flags, **more)


def _disagreement(setup: Setup, bug: str, rank: int | None, call: str, **more: Any) -> Case:
    says = rf"in {call}\b.*\({lines_of(bug.partition('@')[0])}"
    return _hang(setup, bug, rank, says, has_culprit=False, **more)  # type: ignore[arg-type]


def _straggler(title: str, bug: str, rank: int | None, why: str = "", **more: Any) -> Case:
    cause = Cause(why or lines_of(bug.partition("@")[0]))
    return Case(PACED, f"straggler-{title}", bug, rank, cause, is_slow=True, **more)


HANGS = [
    _hang(DDP, "deadlock@step", 1),
    _hang(DDP, "deadlock@evaluate", 4, ranks=2, nodes=3),
    _hang(DDP, "endless_loop@step", 5, ranks=8),
    _hang(DDP, "dead_mount@sample", 2, ranks=3, options=FORK),
    _hang(DDP, "dead_mount@save", 0, ranks=1, nodes=3),
    _hang(DDP, "holds_the_gil@step", 0, ranks=3),
    _hang(DDP, "stopped@step", 1, "rank 1 shows no stack: it is stopped", ranks=4),
    _hang(DDP, "stuck_helper@save", 0),
    _hang(SPAWN, "deadlock@step", 0),
    _hang(TRAINER, "dead_mount@sample", 1, options=FORK),
    _hang(TRAINER, "deadlock@evaluate", 0),
    _hang(LIGHTNING, "deadlock@step", 1),
    _hang(LIGHTNING, "endless_loop@step", 0),
    _hang(ACCELERATE, "stuck_helper@step", 1),
    _disagreement(DDP, "lone_barrier@step", 0, "barrier", ranks=4),
    _disagreement(DDP, "lone_broadcast@step", 3, "broadcast", ranks=2, nodes=2),
    _disagreement(DDP, "all_receive@step", None, "recv", ranks=3),
    _disagreement(TRAINER, "lone_barrier@step", 0, "barrier"),
]

LOADER = "waits for its loader"
STRAGGLERS = [
    _straggler("of-2", "logs_slowly@step", 0),
    _straggler("of-4", "logs_slowly@step", 2, ranks=4),
    _straggler("of-8", "logs_slowly@step", 7, ranks=8),
    _straggler("of-3-nodes", "logs_slowly@step", 3, ranks=2, nodes=3),
    _straggler("twice", "twice_as_slow@step", 1, ranks=3),
    _straggler("now-and-then", "syncs_now_and_then@step", 0, ranks=3),
    _straggler("dataset", "decodes_slowly@sample", 1, LOADER, ranks=3),
    _straggler("worker", "decodes_slowly@sample", 0, LOADER, options=FORK),
    _straggler("node", "whole_node@step", None, "all of ranks 2-3 ", ranks=2, nodes=3),
    _straggler("cores", "shares_its_core@step", 1, "too few cores"),
]

HEALTHY = [
    Case(PACED, "healthy", ranks=4),
    Case(PACED, "healthy-jitter", "jitters@step", ranks=4),
    Case(PACED, "healthy-turns", "takes_turns@step", ranks=3),
    Case(PACED, "healthy-evaluation", "evaluates_alone@step", 0),
    Case(PACED, "healthy-saving", "saves_alone@step", 0),
    Case(PACED, "healthy-compiling", "compiles_alone@step", 1),
]

CASES = {case.name: case for case in HANGS + STRAGGLERS + HEALTHY}
