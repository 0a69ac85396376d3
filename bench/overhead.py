"""What rankrun's protections cost. Usage: python bench/overhead.py [SECTION...]

Run it with a Python that has PyTorch, on an idle machine, after scripts/build.

An overshoot is the job's last report of its memory, less the budget. The launcher's CPU time is
its threads' schedstat. The loader has one worker, whose batches of 32 small images limit its speed.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
RANKRUN = HERE.parent / "build/rankrun"
ENVIRONMENT = {**os.environ, "PYTHON_EXEC": sys.executable}
PAIRS = int(os.environ.get("PAIRS", 10))

CREATE_AND_UNLINK = """
import _posixshmem as shm, os, time
began = time.perf_counter()
for n in range(50000):
    os.close(shm.shm_open(f"/bench-{os.getpid()}", os.O_CREAT | os.O_EXCL | os.O_RDWR))
    shm.shm_unlink(f"/bench-{os.getpid()}")
print((time.perf_counter() - began) / 50000 * 1e6)
"""

# Prints its anonymous memory in MiB after every 4 MiB.
ALLOCATE = """
import mmap, os, sys
area = mmap.mmap(-1, 8 << 30, mmap.MAP_PRIVATE)
area.madvise(getattr(mmap, sys.argv[1]))
base = int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) >> 10
for mib in range(0, 8192, 4):
    area.madvise(23, mib << 20, 4 << 20)  # MADV_POPULATE_WRITE
    os.write(1, b"%d " % (base + mib + 4))
"""

# The same beside 100,000 segments of a page each, in the heap or in the oldest segment.
BESIDE_SEGMENTS = """
import _posixshmem as shm, mmap, os, sys, time
def make(n): return shm.shm_open(f"/bench-{os.getpid()}-{n}", os.O_CREAT | os.O_RDWR)
oldest = make("oldest")
for n in range(100000): fd = make(n); os.write(fd, b"x"); os.close(fd)
time.sleep(1)
area = mmap.mmap(-1, 8 << 30, mmap.MAP_PRIVATE)
base = 390 + (int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) >> 10)
for mib in range(0, 4096, 4):
    if sys.argv[1] == "heap": area.madvise(23, mib << 20, 4 << 20)
    else: os.posix_fallocate(oldest, mib << 20, 4 << 20)
    os.write(1, b"%d " % (base + mib + 4))
"""

STEADY = """
import glob, os, time
data = bytearray(b"x") * (205 << 20)
launcher = open(f"/proc/{os.getppid()}/stat").read().split()[3]
def seconds():
    threads = glob.glob(f"/proc/{launcher}/task/*/schedstat")
    return sum(int(open(path).read().split()[0]) for path in threads) / 1e9
time.sleep(3); before = seconds(); time.sleep(8)
os.write(1, b"%f " % ((seconds() - before) / 8 * 100)); time.sleep(0.5)
"""

# Prints the CPU time of the agent's thread, which holds the GIL for less, as a share of the time.
WATCHED = """
import glob, os, time, torch, torch.distributed as dist
def others():
    threads = set(glob.glob("/proc/self/task/*")) - {f"/proc/self/task/{os.getpid()}"}
    ours = [path for path in threads if open(path + "/comm").read().startswith("rr-")]
    return sum(int(open(path + "/schedstat").read().split()[0]) for path in ours) / 1e9
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
def train(steps):
    for _ in range(steps):
        model(torch.ones(64, 256)).sum().backward(); time.sleep(0.01)
train(100); began, before = time.monotonic(), others(); train(500)
if dist.get_rank() == 0: print((others() - before) / (time.monotonic() - began) * 100)
dist.destroy_process_group()
"""


# FSDP2, whose many collectives each pay for the recorder. It prints the time of a step.
ON_GPUS = """
import ctypes, os, time, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
torch.cuda.set_device(int(os.environ["LOCAL_RANK"])); dist.init_process_group("nccl")
ctypes.CDLL(None).simgpu_kernel_us(2000)
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(12))).cuda()
for module in [*model, model]: fully_shard(module)
def train(steps):
    for _ in range(steps):
        (loss := model(torch.ones(8, 64, device="cuda")).sum()).backward(); loss.item()
train(10); began = time.monotonic(); train(60)
if dist.get_rank() == 0: print((time.monotonic() - began) / 60)
dist.destroy_process_group()
"""


# As WATCHED, in the worst case for a lone rank: a main thread that never waits, 30 frames deep.
# Whole runs vary too much to show that in the time of a step.
ALONE = """
import glob, os, time, torch
def others():
    threads = glob.glob("/proc/self/task/*")
    ours = [path for path in threads if open(path + "/comm").read().startswith("rr-")]
    return sum(int(open(path + "/schedstat").read().split()[0]) for path in ours) / 1e9
weight = torch.nn.Parameter(torch.ones(1)); optimizer = torch.optim.SGD([weight], lr=0.1)
def train(seconds, depth=30):
    if depth: return train(seconds, depth - 1)
    end = time.monotonic() + seconds
    while time.monotonic() < end: weight.sum().backward(); optimizer.step(); sum(range(9999))
train(6); before = others(); train(10); print((others() - before) * 10)
"""


def measure(*arguments: object) -> float:
    """Runs a job, and returns the last number that it prints."""
    command = [str(word) for word in (RANKRUN, *arguments)]
    job = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    return float(job.stdout.split()[-1])


def compare(name: str, baseline: list[object], candidate: list[object]) -> None:
    """Runs the two in alternating order."""
    changes = []
    for pair in range(PAIRS):
        if pair % 2:
            after, before = measure(*candidate), measure(*baseline)
        else:
            before, after = measure(*baseline), measure(*candidate)
        changes.append(100 * (after / before - 1))
    error = statistics.stdev(changes) / PAIRS**0.5
    print(f"{name}: {statistics.mean(changes):+.2f}% (standard error {error:.2f}, {PAIRS} pairs)")


def journal() -> None:
    loop = ["--", sys.executable, "-c", CREATE_AND_UNLINK]
    without = statistics.median(measure("exec", "--no-journal", *loop) for _ in range(3))
    cost = statistics.median(measure("exec", *loop) for _ in range(3)) - without
    print(f"create and unlink: {without:.1f} us, and {cost:.1f} us more with the journal")
    rate = measure(HERE / "loader_throughput.py", 2, "rate")
    print(f"at {rate:.0f} batches/s of 2 segments each, that cost is {2 * rate * cost / 1e4:.2f}%")


def overshoot() -> None:
    for budget in (512, 4096):
        for pages, advice in (("small", "MADV_NOHUGEPAGE"), ("huge", "MADV_HUGEPAGE")):
            job = ["exec", f"--max-rss={budget}M", sys.executable, "-c", ALLOCATE, advice]
            over = [measure(*job) - budget for _ in range(PAIRS)]
            middle, most = statistics.median(over), max(over)
            print(f"overshoot of {budget} MiB, {pages} pages: median {middle:.0f}, most {most:.0f}")


def segments() -> None:
    for place in ("heap", "segment"):
        job = ["exec", "--max-rss=1G", sys.executable, "-c", BESIDE_SEGMENTS, place]
        over = [measure(*job) - 1024 for _ in range(PAIRS)]
        middle, most = statistics.median(over), max(over)
        print(f"overshoot beside 100,000 segments, {place}: median {middle:.0f}, most {most:.0f}")


def idle() -> None:
    for flags in ([], ["--max-rss=4G"], ["--max-rss=230M"]):
        share = measure("--nproc=8", *flags, "--no-python", sys.executable, "-c", STEADY)
        print(f"launcher's CPU over 8 ranks of 210 MiB, {flags}: {share:.2f}% of a core")


def training() -> None:
    """The loader holds about 180 MiB, and its summed RSS is far over this budget."""
    budget = "--max-rss=205M"
    loader = [HERE / "loader_throughput.py", 3, "share"]
    compare(
        f"the worker's time on a core, {budget}", ["--min-free-mem=0", *loader], [budget, *loader]
    )
    command = [str(word) for word in (RANKRUN, budget, loader[0], 20, "rate")]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as job:
        time.sleep(6)
        before = cpu_seconds(job.pid)
        time.sleep(12)
        print(f"launcher's CPU meanwhile: {(cpu_seconds(job.pid) - before) / 0.12:.2f}% of a core")


def collectives() -> None:
    job = ["--nproc=2", "--no-python", sys.executable, "-c", WATCHED]
    shares = sorted(measure(*job) for _ in range(PAIRS))
    print("the agent's threads in a DDP rank, % of a core:", *(f"{one:.2f}" for one in shares))


def alone() -> None:
    shares = sorted(measure("--no-python", sys.executable, "-c", ALONE) for _ in range(PAIRS))
    print("the agent's thread in a lone rank, % of a core:", *(f"{one:.2f}" for one in shares))


def nccl() -> None:
    """On simulated GPUs, which `scripts/test tests/cuda` installs."""
    libraries = RANKRUN.parent / "tests/simgpu"
    python = HERE.parent / ".deps/cuda/bin/python"
    with tempfile.TemporaryDirectory() as node:
        gpus = (
            f"SIMGPU={node}",
            f"LD_LIBRARY_PATH={libraries}",
            f"LD_PRELOAD={libraries}/libcuda.so.1",
        )
        job = ["--nproc=2", "--no-python", "env", *gpus, python, "-c", ON_GPUS]
        print(f"a step without the agent: {measure('--no-python-hook', *job) * 1000:.0f} ms")
        compare("with the agent and the recorder", ["--no-python-hook", *job], [*job])


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


SECTIONS: dict[str, Callable[[], None]] = {
    section.__name__: section
    for section in (journal, overshoot, segments, idle, training, collectives, alone, nccl)
}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
