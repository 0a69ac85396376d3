"""The checks of scripts/gpu-check. Usage: on_hardware.py RANKRUN [CHECK...]"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

NCCL_STEP = """
import os, torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(20):
    optimizer.zero_grad()
    model(torch.randn(32, 64).cuda()).square().mean().backward()
    optimizer.step()
    dist.all_reduce(total := torch.tensor([step + dist.get_rank()]).cuda())
    assert total.item() == sum(step + rank for rank in range(dist.get_world_size())), total
dist.destroy_process_group()
"""

ALLOCATE = """
import sys, time, torch
step, pause, held = int(sys.argv[1]) << 20, float(sys.argv[2]), []
torch.ones(1, requires_grad=True).sum().backward()
while len(held) * step < 4 << 30:
    held.append(torch.ones(step, dtype=torch.uint8, device="cuda"))
    time.sleep(pause)
"""

LEAVE_A_HOLDER = """
import subprocess, sys
hold = "import time, torch; x = torch.ones(1 << 30, dtype=torch.uint8, device='cuda'); " \\
       "print(flush=True); time.sleep(600)"
command = [sys.executable, "-c", hold]
holder = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
holder.stdout.readline()
print(holder.pid)
sys.exit(3)
"""

OUTLIVE_THE_PROBE = """
import os, signal, time, torch
launcher = open(f"/proc/{os.getppid()}/stat").read().rpartition(")")[2].split()[1]
for pid in open(f"/proc/{launcher}/task/{launcher}/children").read().split():
    if open(f"/proc/{pid}/comm").read() == "rr-gpu-probe\\n":
        os.kill(int(pid), signal.SIGKILL)
        print("killed", flush=True)
held = torch.ones(3 << 30, dtype=torch.uint8, device="cuda")
time.sleep(60)
"""

SHARE_AN_EVENT = """
import os, signal, torch
event = torch.cuda.Event(interprocess=True)
event.record()
event.ipc_handle()
print(*(name for name in os.listdir("/dev/shm") if name.startswith("cuda.shm.")), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


FILL = """
import os, sys, time, torch
def take(share):
    return torch.empty(int(torch.cuda.mem_get_info()[1] * share), dtype=torch.uint8, device="cuda")
"""
FRAGMENT = "[take(0.3) for _ in range(3)]; held = [take(0.01) for _ in range(90)][::2]"
LEAK = """
outputs, weight = [], torch.ones(1, requires_grad=True)
while True:
    weight.sum().backward(); outputs.append(take(0.002)); time.sleep(0.05)
"""

# The backward pass makes rankrun watch the GPU.
GRAPH_CAPTURE = """
import time, torch
ones, graph = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
ones.clone().requires_grad_().sum().backward()
with torch.cuda.graph(graph):
    for _ in range(50):
        ones.mul_(1); time.sleep(0.1)
until = time.monotonic() + 15
while time.monotonic() < until:
    graph.replay(); torch.cuda.synchronize()
"""

# With one GPU, two ranks can share it only if NCCL takes them for two hosts.
NCCL_HANG = """
import datetime, os, sys, threading, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
if torch.cuda.device_count() == 1:
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=int(sys.argv[2])))
ones = torch.ones(1024, device="cuda")
for step in range(20):
    if rank == 1 and step == 10:
        threading.Event().wait() if sys.argv[1] == "absent" else dist.broadcast(ones, 0)
    dist.all_reduce(ones)
    ones.sum().item()
"""

# It profiles itself, while its GPU waits for nothing but data, or has work queued meanwhile.
PROFILED = """
import subprocess, sys, time, torch
class Slow(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True: time.sleep(0.05); yield 1
model = torch.nn.Linear(4096, 4096).cuda()
inputs, profile = torch.ones(8192, 4096, device="cuda"), None
for _ in torch.utils.data.DataLoader(Slow()):
    for _ in range(int(sys.argv[2])): model(inputs).sum().backward()
    profile = profile or subprocess.Popen([sys.argv[1], "profile", "--seconds=5", sys.argv[0]])
    if profile.poll() is not None: break
"""


class Failed(Exception):
    pass


@dataclass
class Run:
    status: int
    out: str
    err: str
    report: dict[str, Any]

    def expect(self, holds: object, what: str) -> None:
        if not holds:
            raise Failed(f"expected {what}, but the status is {self.status}:\n{self.err[-3000:]}")

    def ended_on(self, kind: str) -> bool:
        return bool((self.report["root_cause"] or {}).get("kind") == kind)


def rankrun(*subcommand: str) -> list[str]:
    """These jobs fail on purpose, and would crowd the user's own out of the history."""
    return [sys.argv[1], *subcommand, "--no-slurm", "--no-history"]


def run(flags: list[str], source: str, *arguments: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        job, report = Path(folder, "job.py"), Path(folder, "report.json")
        job.write_text(source)
        command = [*rankrun(), f"--report={report}", *flags, str(job), *arguments]
        environment = {**os.environ, "PYTHON_EXEC": sys.executable}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        return Run(done.returncode, done.stdout, done.stderr, json.loads(report.read_text()))


@contextmanager
def neighbour(source: str, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    """Another job, under a rankrun of its own so that it too leaves nothing behind."""
    command = [*rankrun("exec"), "--", sys.executable, "-c", source, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as other:
        try:
            yield other
        finally:
            other.terminate()


def free_gpu_mib() -> int:
    code = "import torch; print(torch.cuda.mem_get_info()[0] >> 20)"
    return int(subprocess.check_output([sys.executable, "-c", code]))


def gpucheck() -> str:
    job = run(["--preflight", "--nproc-per-node=gpu", "--max-vram=1G"], "")
    job.expect(job.status == 0 and "is correct" in job.out, "the preflight to pass")
    return job.out.splitlines()[-1]


def nccl_step() -> str:
    job = run(["--nproc-per-node=gpu"], NCCL_STEP)
    job.expect(job.status == 0, "training to succeed")
    return f"{len(job.report['ranks'])} rank(s)"


def vram_breach() -> str:
    job = run(["--max-vram=2G"], ALLOCATE, "3072", "20")
    job.expect(job.status == 137 and job.ended_on("vram_budget"), "a VRAM breach")
    return str(job.report["root_cause"]["details"][0]["text"])


def vram_leak() -> str:
    job = run(["--max-vram=3G"], ALLOCATE, "16", "0.25")
    job.expect("seems to be leaking" in job.err, "a forecast")
    job.expect(job.ended_on("vram_budget"), "a VRAM breach after the forecast")
    return "forecast, then stopped"


def orphaned_holder() -> str:
    before = free_gpu_mib()
    job = run([], LEAVE_A_HOLDER)
    job.expect(job.status == 3 and job.out.strip(), "the rank to fail beside its holder")
    job.expect(not Path("/proc", job.out.strip()).exists(), "the holder to be gone")
    job.expect(not job.report["cleanup"]["survivors"], "no memory to be reported as held")
    after = free_gpu_mib()
    job.expect(after > before - 256, f"{before} MiB to be free again, not {after}")
    return f"{before} MiB free before, {after} after"


def gpu_count() -> str:
    code = "import torch; print(torch.cuda.device_count())"
    expected = int(subprocess.check_output([sys.executable, "-c", code]))
    job = run(["--nproc-per-node=auto"], "")
    job.expect(len(job.report["ranks"]) == expected, f"{expected} rank(s)")
    return f"{expected}, as PyTorch counts"


def dead_probe() -> str:
    job = run(["--max-vram=2G"], OUTLIVE_THE_PROBE)
    job.expect("killed" in job.out and job.ended_on("vram_budget"), "a breach to be seen after it")
    return "replaced"


def growing_neighbour() -> str:
    with neighbour(ALLOCATE, "64", "0.25"):
        job = run(["--max-vram=1G"], "import time; time.sleep(20)")
    job.expect(job.status == 0 and "--max-vram" not in job.err, "no word of the budget")
    return "not taken for the job's"


def cuda_segment() -> str:
    before = set(os.listdir("/dev/shm"))
    job = run([], SHARE_AN_EVENT)
    made = set(job.out.split()) - before
    job.expect(not made & set(os.listdir("/dev/shm")), f"{made} to be removed")
    return f"{len(made)} made and removed"


def ran_out(source: str, reason: str, *flags: str) -> str:
    job = run(list(flags), FILL + source)
    lines = [line["text"] for line in (job.report["root_cause"] or {}).get("details", [])]
    job.expect(any(reason in line for line in lines), f'the reason "{reason}"')
    return str(lines[1])


def oom_by_outsider() -> str:
    hold = FILL + "held = take(0.6); print(flush=True); time.sleep(600)"
    with neighbour(hold) as outsider:
        if not (outsider.stdout and outsider.stdout.readline()):
            raise Failed("the neighbour could not take 60% of the GPU")
        return ran_out("take(0.6)", "held outside the job")


def oom_by_peer() -> str:
    source = "time.sleep(10 * int(os.environ['RANK'])); held = take(0.6); time.sleep(60)"
    return ran_out(source, "other ranks of this job", "--nproc-per-node=2")


def oom_by_fragments() -> str:
    return ran_out(FRAGMENT + "; take(0.2)", "fragmentation")


def oom_by_leak() -> str:
    return ran_out(LEAK, "outputs, a list")


def oom_by_absurd_request() -> str:
    return ran_out("take(50)", "larger than the whole GPU")


def oom_by_size() -> str:
    return ran_out("held = take(0.6); take(0.6)", "never fitted")


def nccl_timeout() -> str:
    job = run(["--nproc-per-node=2", "--stall-warning=10"], NCCL_HANG, "absent", "30")
    job.expect("keeps its peers waiting" in job.err, "a notice")
    job.expect(job.ended_on("hang") and job.report["root_cause"]["rank"] == 1, "rank 1 to be named")
    return str(job.report["root_cause"]["details"][1]["text"])


def nccl_deadlock() -> str:
    job = run(["--nproc-per-node=2", "--hang-timeout=30"], NCCL_HANG, "disagrees", "120")
    job.expect(job.status == 124, "--hang-timeout to end ranks that all spin")
    job.expect("in broadcast #" in job.err or "would name the calls" in job.err, "the calls' names")
    return str(job.report["root_cause"]["details"][1]["text"])


def graph_capture() -> str:
    job = run(["--nproc-per-node=1", "--hang-timeout=10"], GRAPH_CAPTURE)
    job.expect(job.status == 0, "a capture to survive rankrun's queries, and replays to be no hang")
    return "a capture of 5 s and replays of 15 s were left alone"


def profile() -> str:
    for passes, verdict in ("0", "GPU waits for data"), ("400", "GPU has work"):
        job = run([], PROFILED, sys.argv[1], passes)
        job.expect(verdict in job.out, f"the verdict that the {verdict}, and not\n{job.out}")
    return "a wait for data was told from one that the GPU's work hides"


CHECKS: list[Callable[[], str]] = [
    gpucheck,
    nccl_step,
    nccl_timeout,
    nccl_deadlock,
    graph_capture,
    profile,
    vram_breach,
    vram_leak,
    orphaned_holder,
    gpu_count,
    dead_probe,
    growing_neighbour,
    cuda_segment,
    oom_by_outsider,
    oom_by_peer,
    oom_by_fragments,
    oom_by_leak,
    oom_by_absurd_request,
    oom_by_size,
]


def has_gpu() -> bool:
    code = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    has_torch = importlib.util.find_spec("torch") is not None
    return has_torch and subprocess.call([sys.executable, "-c", code]) == 0


def main() -> int:
    known = {check.__name__: check for check in CHECKS}
    if unknown := set(sys.argv[2:]) - set(known):
        print(f"there is no check {min(unknown)}; use {', '.join(known)}", file=sys.stderr)
        return 2
    if not has_gpu():
        print(f"{sys.executable} has no PyTorch that sees a GPU; set PYTHON_EXEC", file=sys.stderr)
        return 2
    failures = 0
    for name in sys.argv[2:] or known:
        began = time.monotonic()
        try:
            print(f"pass  {name}: {known[name]()} ({time.monotonic() - began:.0f} s)", flush=True)
        except Failed as failure:
            print(f"FAIL  {name}: {failure}", flush=True)
            failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
