"""The bugs, and the harmless habits that look like bugs.

A script calls reach() at each place. $BUG is FUNCTION@PLACE, and $BUG_RANK picks the rank (all, if
it is unset). They are variables so that no command line gives the answer away.
"""

import atexit
import ctypes
import json
import logging
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# A bug gets what the place is working on: init_process_group's arguments, a sample or a batch.
Bug = Callable[[Any], None]
BUGS: dict[str, Bug] = {}
kept: list[Any] = []


def bug(function: Bug) -> Bug:
    BUGS[function.__name__] = function
    return function


def reach(place: str, rank: int, subject: Any = None) -> None:
    name, _, its_place = os.environ.get("BUG", "").partition("@")
    if place == its_place and rank == int(os.environ.get("BUG_RANK", rank)):
        BUGS[name](subject)


# Exceptions


@bug
def missing_key(_: Any) -> None:
    record = {"label": 1}
    print(record["target"])


@bug
def missing_file(_: Any) -> None:
    json.loads(Path("vocabulary.json").read_text())


@bug
def missing_module(_: Any) -> None:
    __import__("fused_kernels")


@bug
def wrong_shape(batch: Any) -> None:
    batch["features"] = batch["features"][:, 1:]


@bug
def wrong_label(sample: Any) -> None:
    sample["labels"] = torch.tensor(99)


@bug
def not_finite(batch: Any) -> None:
    assert batch["features"].log().isfinite().all(), "the features are not finite"


@bug
def empty_mean(_: Any) -> None:
    scores: list[float] = []
    print(sum(scores) / len(scores))


@bug
def unpicklable(_: Any) -> None:
    torch.save({"lock": threading.Lock()}, "state.pt")


# Deaths without an exception


@bug
def null_pointer(_: Any) -> None:
    ctypes.string_at(0)


@bug
def native_check(_: Any) -> None:
    os.abort()


@bug
def killed(_: Any) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


@bug
def out_of_data(_: Any) -> None:
    sys.exit(0)


# Exceptions after which the rank cannot exit


@bug
def stuck_handler(subject: Any) -> None:
    uploads: queue.Queue[str] = queue.Queue()
    uploads.put("metrics")
    atexit.register(uploads.join)
    missing_key(subject)


@bug
def stuck_thread(subject: Any) -> None:
    requests: queue.Queue[str] = queue.Queue()
    threading.Thread(target=requests.get).start()
    missing_key(subject)


# Memory


@bug
def leak(_: Any) -> None:
    """400 MiB a step, so 1.6 GiB if no budget ends the job."""
    for _ in range(25):
        kept.append(torch.ones(4 << 20))
        time.sleep(0.05)


@bug
def huge_sample(sample: Any) -> None:
    sample["image"] = torch.ones(4 << 20)


# Groups that do not form


@bug
def rank_from_slurm(arguments: Any) -> None:
    arguments.update(
        rank=int(os.environ.get("SLURM_PROCID", 0)), world_size=int(os.environ["WORLD_SIZE"])
    )


@bug
def four_gpus(arguments: Any) -> None:
    arguments.update(rank=int(os.environ["RANK"]), world_size=4)


@bug
def own_address(_: Any) -> None:
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")


@bug
def sweep(arguments: Any) -> None:
    """Makes a group for each trial, and each time another rank is late."""
    for trial in range(3):
        dist.init_process_group(**arguments)
        dist.barrier()
        late = dist.get_rank() == trial % 2
        dist.destroy_process_group()
        time.sleep(late)


# Harmless


@bug
def caught_exception(subject: Any) -> None:
    try:
        missing_file(subject)
    except OSError:
        logging.exception("using the default vocabulary")


@bug
def failing_thread(subject: Any) -> None:
    thread = threading.Thread(target=missing_key, args=[subject])
    thread.start()
    thread.join()


@bug
def failing_helper(_: Any) -> None:
    subprocess.run([sys.executable, "-c", "import fused_kernels"], check=False)


@bug
def crashing_probe(_: Any) -> None:
    subprocess.run([sys.executable, "-c", "import ctypes; ctypes.string_at(0)"], check=False)


@bug
def pool(_: Any) -> None:
    with multiprocessing.get_context("fork").Pool(2) as workers:
        workers.map(abs, range(100))


@bug
def slow_handler(_: Any) -> None:
    def upload() -> None:
        for part in range(30):
            Path(f"upload.{part % 2}").write_bytes(os.urandom(1 << 20))
            time.sleep(0.5)

    atexit.register(upload)


@bug
def exit_in_handler(subject: Any) -> None:
    try:
        missing_file(subject)
    except OSError:
        print("nothing to publish")
        sys.exit(0)
