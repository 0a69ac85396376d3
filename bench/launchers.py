"""rankrun beside torchrun, mpiexec and a shell. Usage: launchers.py RANKRUN [SECTION...]

scripts/bench runs it. docs/benchmarks.md has the figures.

A failure is a SIGKILL to one rank. The next attempt counts as running once all its ranks have
printed a line. For the first collective, each rank imports torch, joins a gloo group and does an
all-reduce. Idle CPU is the schedstat of every thread of the launcher and its helpers, over 20 s.
The --tee job writes log files too, and the time of an empty launch is subtracted. The shell's time
is the floor there, since it only makes the lines.
"""

import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from faults import measure as measure_faults
from goodput import measure as measure_goodput

RANKRUN = sys.argv[1]
TORCHRUN = str(Path(sys.executable).with_name("torchrun"))
LAUNCHERS = ["rankrun", "torchrun", "mpiexec", "shell"]
# torchrun would turn $$ into $.
IDLE_RANK = ["sh", "-c", "read pid rest </proc/self/stat; echo $pid; exec sleep 999"]

FIRST_COLLECTIVE = """
import os, time, torch, torch.distributed as dist
store = f"file://{os.getcwd()}/store{os.environ['TORCHELASTIC_RESTART_COUNT']}"
dist.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=8)
dist.all_reduce(torch.ones(1))
os.write(1, b"%d\\n" % os.getpid())
time.sleep(999)
"""

# Rank 0 spins in Python, the worst case, as it never lets go of the GIL by itself. It prints
# the share of its calmest second in which it did not run. rankrun's work recurs in every second,
# and the machine's noise does not.
HELD_UP = """
import os, time, torch, torch.distributed as dist
rank = int(os.environ.get("RANK") or os.environ["PMI_RANK"])
if rank: os.sched_setaffinity(0, set(range(os.cpu_count())) - os.sched_getaffinity(0))
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))(torch.ones(8)).sum().backward()
def second():
    held, last = 0, time.perf_counter()
    end = last + 1
    while last < end:
        now = time.perf_counter()
        held += (now - last > 5e-6) * (now - last)
        last = now
    return 100 * held
os.write(1, b"%d\\n" % os.getpid())
if rank == 0: time.sleep(1); print(min(second() for _ in range(7)), flush=True)
time.sleep(999)
"""


def command(launcher: str, ranks: int, program: list[str], *flags: str) -> list[str]:
    if launcher == "mpiexec":
        return ["mpiexec", "-n", str(ranks), *program]
    if launcher == "shell":  # by its path, since true is also built in
        return ["sh", "-c", '/usr/bin/"$@" & ' * ranks + "wait", "sh", *program]
    python = [] if program[0].endswith(".py") else ["--no-python"]
    return [
        RANKRUN if launcher == "rankrun" else TORCHRUN,
        f"--nproc-per-node={ranks}",
        *flags,
        *python,
        *program,
    ]


def compare(
    title: str, measure: Callable[[str], float], runs: int, launchers: list[str] = LAUNCHERS
) -> None:
    """Takes turns, and prints medians. torchrun is run at most five times."""
    values: dict[str, list[float]] = {launcher: [] for launcher in launchers}
    for turn in range(runs):
        for launcher in launchers:
            if launcher != "torchrun" or turn % max(runs // 5, 1) == 0:
                values[launcher].append(measure(launcher))
    cells = (
        f"{name} {statistics.median(all_):.4g} ({min(all_):.4g} to {max(all_):.4g})"
        for name, all_ in values.items()
    )
    print(f"{title}: {'; '.join(cells)}", flush=True)


def milliseconds_for(words: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    return (time.perf_counter() - began) * 1000


class Job:
    """Its ranks each print their pid when they are ready."""

    def __init__(self, words: list[str], ranks: int) -> None:
        self.ranks = ranks
        self.process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.pids = self.await_ranks()

    def read_line(self) -> bytes:
        assert self.process.stdout is not None
        return self.process.stdout.readline()

    def await_ranks(self) -> list[int]:
        return [int(self.read_line()) for _ in range(self.ranks)]

    def milliseconds_to_restart(self) -> float:
        began = time.perf_counter()
        os.kill(self.pids[3], signal.SIGKILL)
        self.pids = self.await_ranks()
        return (time.perf_counter() - began) * 1000

    def own_pids(self) -> list[int]:
        """The launcher and all its helpers."""
        found, unseen = [], [self.process.pid]
        while unseen:
            found.append(pid := unseen.pop())
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                unseen += [
                    child
                    for child in map(int, children.read_text().split())
                    if child not in self.pids
                ]
        return found


@contextmanager
def running(words: list[str], ranks: int = 8) -> Iterator[Job]:
    job = Job(words, ranks)
    with job.process:
        try:
            yield job
        finally:
            if job.process.poll() is None:
                os.killpg(job.process.pid, signal.SIGTERM)
            job.process.wait()
            # torchrun can leave ranks behind. Only ours work in this private folder.
            for pid in job.pids:
                with suppress(OSError):
                    if os.path.samefile(f"/proc/{pid}/cwd", "."):
                        os.kill(pid, signal.SIGKILL)


def pss_mib(pids: list[int]) -> float:
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(text.split("Pss:")[1].split()[0]) for text in texts) / 1024


def memory_of(launcher: str, ranks: int = 8) -> float:
    with running(command(launcher, ranks, IDLE_RANK), ranks) as job:
        time.sleep(0.5)
        return pss_mib(job.own_pids())


def goodput() -> None:
    for framework in ("trainer", "ddp"):
        measure_goodput(RANKRUN, TORCHRUN, framework)


def faults() -> None:
    for framework in ("trainer", "fsdp2"):
        measure_faults(RANKRUN, framework)


def launch() -> None:
    compare("launch to exit, ms", lambda name: milliseconds_for(command(name, 8, ["true"])), 200)


def footprint() -> None:
    def idle_share(launcher: str) -> float:
        with running(command(launcher, 8, IDLE_RANK)) as job:
            time.sleep(4)
            threads = [
                path
                for pid in job.own_pids()
                for path in Path(f"/proc/{pid}/task").glob("*/schedstat")
            ]
            before = sum(int(path.read_text().split()[0]) for path in threads)
            time.sleep(20)
            return (sum(int(path.read_text().split()[0]) for path in threads) - before) / 2e8

    compare("launcher's PSS, MiB", memory_of, 1)
    compare("idle CPU, % of a core", idle_share, 2, LAUNCHERS[:2])


def failure() -> None:
    def until_exit(launcher: str) -> float:
        with running(command(launcher, 8, IDLE_RANK)) as job:
            began = time.perf_counter()
            os.kill(job.pids[3], signal.SIGKILL)
            job.process.wait()
            return (time.perf_counter() - began) * 1000

    def until_restart(launcher: str) -> float:
        with running(command(launcher, 8, IDLE_RANK, "--max-restarts=1")) as job:
            return job.milliseconds_to_restart()

    compare("failure to exit, ms", until_exit, 20, LAUNCHERS[:3])
    compare("failure to next attempt, ms", until_restart, 20, LAUNCHERS[:2])


def tee() -> None:
    def through(launcher: str) -> float:
        into_pipe, flags = ["sh", "-c", '"$@" | cat', "sh"], ["--tee=3", "--log-dir=logs"]
        lines = ["seq", "-f", "step %.0f of the training loop", "250000"]
        full, empty = (
            milliseconds_for(into_pipe + command(launcher, 4, program, *flags))
            for program in (lines, ["true"])
        )
        shutil.rmtree("logs", ignore_errors=True)
        return full - empty

    title = "1M lines through --tee into a pipe, beyond a launch, ms"
    compare(title, through, 10, ["rankrun", "torchrun", "shell"])


def scale() -> None:
    for ranks in (8, 80, 512):
        took = statistics.median(
            milliseconds_for(command("rankrun", ranks, ["true"])) for _ in range(5)
        )
        print(f"{ranks} ranks: {took:.0f} ms, {memory_of('rankrun', ranks):.1f} MiB", flush=True)


def training() -> None:
    """On one core with its launcher, so that all of the launcher's work holds the rank up."""
    Path("spin.py").write_text(HELD_UP)
    core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]

    def held_up(launcher: str) -> float:
        Path("store").unlink(missing_ok=True)
        with running([*core, *command(launcher, 2, [sys.executable, "spin.py"])], 2) as job:
            return float(job.read_line())

    excess = [held_up("rankrun") - held_up("mpiexec") for _ in range(6)]
    error = statistics.stdev(excess) / len(excess) ** 0.5
    print(
        "a rank is held up more under rankrun than under mpiexec, % of its time: "
        f"{statistics.mean(excess):.2f}, standard error {error:.2f}",
        flush=True,
    )


def warm() -> None:
    Path("collective.py").write_text(FIRST_COLLECTIVE)
    memory = {}

    def restart(launcher: str) -> float:
        for store in Path().glob("store*"):
            store.unlink()
        flags = ["--max-restarts=1", *launcher.split()[1:]]
        with running(command(launcher.split()[0], 8, ["collective.py"], *flags)) as job:
            memory[launcher] = round(pss_mib(job.own_pids() + job.pids))
            return job.milliseconds_to_restart()

    compare(
        "failure to first collective, ms", restart, 2, ["rankrun --preload=torch", *LAUNCHERS[:2]]
    )
    print(f"the whole job's PSS, MiB: {memory}")


SECTIONS = {
    section.__name__: section
    for section in (goodput, faults, launch, footprint, failure, tee, scale, training, warm)
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(PYTHON_EXEC=sys.executable, TMPDIR=folder, PATH="/usr/bin:/bin")
        for name in sys.argv[2:] or SECTIONS:
            SECTIONS[name]()
