"""What each kind of fault costs a job on three nodes with simulated GPUs. launchers.py runs it.

The nodes are launchers on this machine, each with one rank and one spare GPU. SEED orders the
faults and picks their nodes and moments. The GPU goes bad last, since torchrun does not get past
that. docs/benchmarks.md has the figures.

A node has as much memory as Slurm's variables say, and a rank that takes more is killed, as the
kernel would. A hang is noticed by the job's own timeout for collectives, under both launchers.
"""

import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from goodput import Step

ROOT = Path(__file__).resolve().parent.parent
PYTHON = ROOT / ".deps/cuda/bin/python"
SEED = int(os.environ.get("SEED", 1))
TIMEOUT, NODE_MIB, PATIENCE = 30, 3000, 180
MEETING = "last_call_timeout=5,keep_alive_interval=1,keep_alive_max_attempt=10"
THEIRS = [str(PYTHON), "-m", "torch.distributed.run", "--max-restarts=12", "--monitor-interval=0.1"]


def family_of(pid: int) -> list[int]:
    tasks = Path(f"/proc/{pid}/task")
    with suppress(OSError):
        children = [
            one for task in tasks.iterdir() for one in (task / "children").read_text().split()
        ]
        return [pid, *(member for child in children for member in family_of(int(child)))]
    return []


class Cluster:
    def __init__(self, folder: Path, launcher: list[str], framework: str, simulator: Path) -> None:
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.nodes: list[subprocess.Popen[bytes]] = []
        for node in range(3):
            (gpus := folder / f"gpus{node}").mkdir(parents=True)
            (gpus / "facts").write_text("gpu 16384 0\ngpu 16384 1\n")
            variables = {
                "PYTHON_EXEC": PYTHON,
                "SIMGPU": gpus,
                "NCCL_HOSTID": node,
                "LD_LIBRARY_PATH": simulator,
                "LD_PRELOAD": simulator / "libcuda.so.1",
                "GLOO_SOCKET_IFNAME": "lo",
                "OMP_NUM_THREADS": 1,
                "TIMEOUT": TIMEOUT,
                "SLURM_JOB_ID": 1,
                "SLURMD_NODENAME": node,
                "SLURM_MEM_PER_NODE": NODE_MIB,
                "XDG_STATE_HOME": folder,
            }
            if launcher == THEIRS:
                # Or else ranks find the last attempt's addresses, and sleep a minute after a hang.
                variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = 1
                variables["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = 100
            flags = [
                *("--nnodes=2:3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"),
                *(f"--rdzv-conf={MEETING},is_host={node == 0:d}", "--local-addr=127.0.0.1"),
            ]
            with open(folder / f"log{node}", "w") as log:
                self.nodes.append(
                    subprocess.Popen(
                        [*launcher, *flags, ROOT / "bench/faulted_job.py", framework],
                        cwd=folder,
                        env=os.environ | {name: str(value) for name, value in variables.items()},
                        stdout=log,
                        stderr=log,
                    )
                )

    def steps(self) -> list[Step]:
        path = self.folder / "steps"
        rows = map(str.split, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [Step(float(at), int(number), "", int(pid)) for at, number, pid in rows]

    def kill(self, node: int) -> None:
        if self.nodes[node].poll() is None:
            for pid in family_of(self.nodes[node].pid):
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
        self.nodes[node].wait()

    def _kill_what_is_too_large(self) -> None:
        for pid in (pid for node in self.nodes for pid in family_of(node.pid)):
            with suppress(OSError, IndexError):
                kib = Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]
                if int(kib) > NODE_MIB << 10:
                    os.kill(pid, signal.SIGKILL)

    def comes_to(self, condition: Callable[[], object]) -> bool:
        give_up_at = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > give_up_at or self.nodes[0].poll() is not None:
                return bool(condition())
            self._kill_what_is_too_large()
            time.sleep(0.05)
        return True

    def trains(self, steps: int) -> bool:
        """For that many steps with no restart."""
        done = len(self.steps())
        return self.comes_to(
            lambda: len(new := self.steps()[done:]) >= steps and new[-steps].pid == new[-1].pid
        )

    def suffer(self, fault: str, node: int) -> str | None:
        """Says what it has cost, unless the job has not got over it."""
        old = self.steps()[-1].pid
        if fault == "lost node":
            self.kill(node)
        elif fault == "bad GPU":
            (self.folder / f"gpus{node}/broken").write_text("broken 0 214 48\n")
        else:
            (self.folder / f"{fault}.{node}").touch()
        if not self.comes_to(lambda: self.steps()[-1].pid != old) or not self.trains(3):
            return None
        steps = self.steps()
        last = max(step for step in steps if step.pid == old)
        first = min(step for step in steps if step.pid == steps[-1].pid)
        pause = first.at - last.at - (TIMEOUT if fault == "hang" else 0)
        return f"{pause:.1f} s, and {last.number + 1 - first.number} steps again"


def play(cluster: Cluster, title: str, first_steps: int) -> bool:
    chance = random.Random(SEED)
    faults = chance.sample(["crash", "crash", "hang", "hang", "leak"], 5)
    if not cluster.trains(first_steps):
        return False
    for fault in [*faults, "lost node", "bad GPU"]:
        node = 2 if fault == "lost node" else chance.randrange(2)
        cost = cluster.suffer(fault, node)
        print(f"{title}, {fault} on node {node}: {cost or 'the job did not go on'}", flush=True)
        if not cost or not cluster.trains(chance.randrange(25, 45)):
            return False
    (cluster.folder / "next").write_text(str(cluster.steps()[-1].number + 10))
    (cluster.folder / "next").rename(cluster.folder / "end")
    return cluster.comes_to(lambda: cluster.nodes[0].poll() == 0)


def measure(rankrun: str, framework: str) -> None:
    launchers = {"rankrun": [rankrun, "--unattended", "--checkpoint-dir=out"], "torchrun": THEIRS}
    for name in os.environ.get("LAUNCHERS", "rankrun torchrun").split():
        simulator = Path(rankrun).parent / "tests/simgpu"
        cluster = Cluster(Path(framework, name).resolve(), launchers[name], framework, simulator)
        try:
            # A restart is warm only once the libraries are loaded beside the first attempt.
            first_steps = 250 if name == "rankrun" else 30
            has_finished = play(cluster, f"{framework} under {name}", first_steps)
        finally:
            for node in range(3):
                cluster.kill(node)
        print(
            f"{framework} under {name} {'has' if has_finished else 'has not'} finished", flush=True
        )
