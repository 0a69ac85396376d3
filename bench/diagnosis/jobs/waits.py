"""The bugs that make ranks wait for each other, and the habits that only look like them."""

import itertools
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from typing import Any

import torch
import torch.distributed as dist
from bugs import bug

STEP = 0.2  # of train_paced.py
calls = itertools.count()

# Hangs


@bug
def deadlock(_: Any) -> None:
    lock = threading.Lock()
    with lock:
        lock.acquire()


@bug
def endless_loop(_: Any) -> None:
    position = 0
    while position != 1:
        position += 2


@bug
def dead_mount(_: Any) -> None:
    os.mkfifo(name := f"shard-{os.getpid()}")
    with open(name, "rb") as shard:
        shard.read()


@bug
def holds_the_gil(_: Any) -> None:
    re.match(r"(a+)+$", "a" * 64 + "b")


@bug
def stopped(_: Any) -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


@bug
def stuck_helper(_: Any) -> None:
    subprocess.run(["sleep", "999"], check=True)


@bug
def lone_barrier(_: Any) -> None:
    dist.barrier()


@bug
def lone_broadcast(_: Any) -> None:
    dist.broadcast(torch.zeros(1), src=0)


@bug
def all_receive(_: Any) -> None:
    dist.recv(torch.zeros(1), src=(dist.get_rank() + 1) % dist.get_world_size())


# Stragglers, each 20% slow unless its name says otherwise


@bug
def logs_slowly(_: Any) -> None:
    time.sleep(STEP / 5)


@bug
def twice_as_slow(_: Any) -> None:
    time.sleep(STEP)


@bug
def syncs_now_and_then(_: Any) -> None:
    if next(calls) % 5 == 0:
        time.sleep(STEP)


@bug
def decodes_slowly(_: Any) -> None:
    """Of a batch's two samples, in the rank or in a worker beside its step."""
    time.sleep(STEP * (0.65 if torch.utils.data.get_worker_info() else 0.1))


@bug
def whole_node(_: Any) -> None:
    if os.environ["GROUP_RANK"] == "1":
        time.sleep(STEP / 5)


@bug
def shares_its_core(_: Any) -> None:
    if next(calls) == 0:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        neighbour = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
        for _ in range(5):
            subprocess.Popen([sys.executable, "-c", neighbour])


# Healthy


@bug
def jitters(_: Any) -> None:
    time.sleep(random.expovariate(5 / STEP))


@bug
def takes_turns(_: Any) -> None:
    if next(calls) // 25 % dist.get_world_size() == dist.get_rank():
        time.sleep(STEP / 2)


@bug
def evaluates_alone(_: Any) -> None:
    if next(calls) == 20:
        model, until = torch.nn.Linear(256, 256), time.monotonic() + 70
        while time.monotonic() < until:
            model(torch.randn(256, 256))


@bug
def saves_alone(_: Any) -> None:
    if next(calls) % 75 == 50:
        torch.save(torch.zeros(1 << 24), "checkpoints/model.pt")
        time.sleep(3)


@bug
def compiles_alone(_: Any) -> None:
    if next(calls) == 20:
        torch.compile(torch.nn.TransformerEncoderLayer(64, 4), backend="aot_eager")(
            torch.ones(8, 64)
        )
