"""The share of the time that trains, when ranks die or leak. launchers.py runs it.

All jobs of one framework run at once, so that they share the machine's noise. Their kills are
spread out, so that no two restart together. docs/benchmarks.md has the figures.

A job has 2 ranks with 2 loader workers each, and resumes by itself. A kill costs any launcher the
step that it cuts off and those since the last save, which is about 1% of the time here. A leak is
4 MiB a step.
"""

import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

JOB = Path(__file__).resolve().with_name("resuming_job.py")
MINUTES = int(os.environ.get("MINUTES", 5))
# Warm restarts, renewal and recycling, with a budget that a leak fills in about a minute.
OVERNIGHT = [
    *("--preload=auto", "--hang-timeout=30min", "--max-rss=1600M", "--renew-loaders-at=80%"),
    *("--recycle-at=90%", "--checkpoint-dir=out"),
]


class Step(NamedTuple):
    at: float
    number: int
    loss: str
    pid: int


class Run:
    def __init__(self, folder: Path, launcher: list[str], framework: str, leak: str) -> None:
        self.folder = folder
        (folder / "out").mkdir(parents=True)
        flags = ["--standalone", "--nproc-per-node=2", "--max-restarts=1000"]
        with open(folder / "log", "w") as log:
            self.process = subprocess.Popen(
                [*launcher, *flags, JOB, framework, leak], cwd=folder, stdout=log, stderr=log
            )

    def steps(self) -> list[Step]:
        path = self.folder / "steps.1"
        rows = map(str.split, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [Step(float(at), int(number), loss, int(pid)) for at, number, loss, pid in rows]

    def await_first_step(self) -> None:
        while not self.steps():
            if self.process.poll() is not None:
                sys.exit((self.folder / "log").read_text())
            time.sleep(0.2)

    def kill_rank(self) -> None:
        pid = self.steps()[-1].pid
        with suppress(OSError):  # it may not have trained since the last kill
            if os.path.samefile(f"/proc/{pid}/cwd", self.folder):
                os.kill(pid, signal.SIGKILL)

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()

    def progress(self, began: float, ended: float) -> int:
        steps = self.steps()
        first, last = (max(one.number for one in steps if one.at <= at) for at in (began, ended))
        return last - first

    def describe_restarts(self) -> str:
        seams = [(old, new) for old, new in pairwise(self.steps()) if old.pid != new.pid]
        if not seams:
            return "no restart"
        pauses = sorted(new.at - old.at for old, new in seams)
        repeated = statistics.mean(old.number + 1 - new.number for old, new in seams)
        return (
            f"{len(seams)} restarts, from step to step in {statistics.median(pauses):.2f} s "
            f"({pauses[0]:.2f} to {pauses[-1]:.2f}), repeating {repeated:.1f} steps"
        )


def measure(rankrun: str, torchrun: str, framework: str) -> None:
    ours = [rankrun, *OVERNIGHT]
    # Otherwise plain DDP finds the last attempt's addresses in torchrun's store, and hangs.
    theirs = ["env", f"TORCH_DISABLE_SHARE_RDZV_TCP_STORE={framework == 'ddp':d}", torchrun]
    plan = {
        "undisturbed, torchrun": (theirs, "nowhere"),
        "killed, torchrun": (theirs, "nowhere"),
        "killed, rankrun without flags": ([rankrun], "nowhere"),
        "killed, rankrun": (ours, "nowhere"),
        "loaders leak, rankrun": (ours, "loaders"),
        "the rank leaks, rankrun": (ours, "rank"),
    }
    runs: dict[str, Run] = {}
    with ExitStack() as stack:
        for name, (launcher, leak) in plan.items():
            runs[name] = Run(Path(framework, name).resolve(), launcher, framework, leak)
            stack.callback(runs[name].stop)
            runs[name].await_first_step()
        began = time.monotonic()
        killed = [run for name, run in runs.items() if name.startswith("killed")]
        for minute in range(MINUTES):
            for turn, run in enumerate(killed):
                # The drift moves the kills through the time between two saves.
                at = began + 60 * minute + 10 + 20 * turn + minute / MINUTES
                time.sleep(max(at - time.monotonic(), 0))
                run.kill_rank()
        time.sleep(max(began + 60 * MINUTES - time.monotonic(), 0))
    undisturbed = runs.pop("undisturbed, torchrun")
    losses = {step.number: step.loss for step in undisturbed.steps()}
    for name, run in runs.items():
        ours_did, it_did = (one.progress(began, began + 60 * MINUTES) for one in (run, undisturbed))
        differing = sum(losses.get(step.number, step.loss) != step.loss for step in run.steps())
        print(
            f"goodput of {framework}, {name}: {ours_did / it_did:.1%} of {it_did} steps; "
            f"{run.describe_restarts()}; {differing} losses differ",
            flush=True,
        )
