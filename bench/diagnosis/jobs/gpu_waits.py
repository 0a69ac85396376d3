"""As waits.py, for what only a job on GPUs can do. tests/simgpu has the simulator's calls."""

import ctypes
import fcntl
import itertools
import os
import subprocess
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from bugs import bug
from waits import deadlock

simulator = ctypes.CDLL(None)
calls = itertools.count()
usual_microseconds = 0


def set_kernel_time(microseconds: int) -> None:
    global usual_microseconds
    simulator.simgpu_kernel_us(usual_microseconds := microseconds)


def is_last() -> bool:
    return bool(dist.get_rank() == dist.get_world_size() - 1)


# Hangs


@bug
def endless_kernel(_: Any) -> None:
    simulator.simgpu_stall(10**7)


@bug
def endless_kernel_and_sync(_: Any) -> None:
    simulator.simgpu_stall(10**7)
    torch.cuda.synchronize()


@bug
def lone_all_gather(_: Any) -> None:
    parts = [torch.zeros(8, device="cuda") for _ in range(dist.get_world_size())]
    dist.all_gather(parts, parts[0])


@bug
def uneven_sizes(_: Any) -> None:
    dist.all_reduce(torch.zeros(4113 if is_last() else 4096, device="cuda"))


@bug
def lone_synced_log(module: Any) -> None:
    module.log("examples", torch.ones((), device="cuda"), sync_dist=True)


@bug
def peers_keep_the_gil(_: Any) -> None:
    """The others fill their queues with launches that keep it, as compiled kernels' do."""
    if is_last() and next(calls) == 0:
        dist.barrier()
        deadlock(None)
    dist.barrier()
    dist.all_reduce(torch.zeros(9, device="cuda"))
    for _ in range(2000):
        ctypes.PyDLL(None).simgpu_stall(0)


@bug
def leaves_early(_: Any) -> None:
    torch.cuda.synchronize()
    sys.exit()


@bug
def crossed_groups(_: Any) -> None:
    groups, ones = [dist.new_group() for _ in range(2)], torch.ones(4, device="cuda")
    for group in groups + (groups[::-1] if is_last() else groups):
        dist.all_reduce(ones, group=group)
        ones.sum().item()


# Stragglers


@bug
def slow_gpu(_: Any) -> None:
    simulator.simgpu_kernel_us(usual_microseconds * 3 // 2)


@bug
def hot_gpu(_: Any) -> None:
    if next(calls) == 0:
        with open(f"{os.environ['SIMGPU']}/heat", "w") as facts:
            facts.write(f"throttled {torch.cuda.current_device()} 64 60\n")


@bug
def prepares_slowly(_: Any) -> None:
    time.sleep(0.07)


@bug
def reads_slowly(_: Any) -> None:
    time.sleep(0.15 if torch.utils.data.get_worker_info() else 0.035)


# Healthy


@bug
def reads_the_loss_otherwise(loss: Any) -> None:
    float(loss.detach())


@bug
def works_beside_its_gpu(_: Any) -> None:
    time.sleep(0.08)


@bug
def slightly_slow_gpu(_: Any) -> None:
    simulator.simgpu_kernel_us(usual_microseconds * 103 // 100)


@bug
def evaluates_on_its_gpu(_: Any) -> None:
    until = time.monotonic() + (20 if next(calls) == 20 else 0)
    while time.monotonic() < until:
        torch.ones(8, device="cuda").sum().item()


@bug
def replays_a_graph(_: Any) -> None:
    if next(calls) == 20:
        graph, ones = torch.cuda.CUDAGraph(), torch.ones(4, device="cuda")
        with torch.cuda.graph(graph):
            for _ in range(40):
                dist.all_reduce(ones.mul_(2))
                time.sleep(0.1)
        for _ in range(60):
            graph.replay()
            ones.sum().item()


@bug
def builds_under_a_lock(_: Any) -> None:
    if next(calls) == 20:
        with open("build.lock", "a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            compiler = "import time\nwhile time.process_time() < 15: pass"
            if not os.path.exists("built"):
                subprocess.run([sys.executable, "-c", compiler], check=True)
            open("built", "w").close()
