"""What can be seen at a glance of whether the job's main thread works or waits."""

from __future__ import annotations

import os
import sys
import time

from . import core, flight_recorder
from .collectives import C10D
from .torch_taps import uses_cuda

_TORCH = sys.modules["torch"].__path__[0]
_WAITS_FOR_PEERS = C10D, f"{_TORCH}/autograd/", f"{_TORCH}/nn/parallel/distributed.py"
LOADERS = {
    f"{_TORCH}/utils/data/dataloader.py",
    getattr(sys.modules.get("accelerate.data_loader"), "__file__", None),
}


def _read(name: str) -> bytes:
    try:
        fd = os.open(f"/proc/self/task/{os.getpid()}/{name}", os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(fd, 256)
    finally:
        os.close(fd)


def seconds_queued() -> float:
    """For which it was ready to run and had no core."""
    return int((_read("schedstat") or b"0 0").split()[1]) / 1e9


def seconds_run() -> float:
    return time.clock_gettime(time.pthread_getcpuclockid(core.main_thread()))


def is_asleep() -> bool:
    return _read("stat").rpartition(b") ")[2][:1] == b"S" and not core.holds_main_thread()


def is_on_gpu() -> bool:
    return uses_cuda() and flight_recorder.sees_gpu()


def is_held_up(file: str) -> bool:
    """By its GPU or, without one, by its peers. `file` is that of its innermost frame."""
    # While its GPU has work, nothing that the host does holds the job up.
    if uses_cuda():
        return flight_recorder.is_held_up(True)
    return (flight_recorder.is_held_up(False) or file.startswith(_WAITS_FOR_PEERS)) and is_asleep()
