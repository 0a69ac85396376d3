"""Checks that a new loader worker would make the same batches as the old one.

Each forks a twin, which makes the same few batches and is thrown away. So the check changes nothing
in either worker.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import io
import multiprocessing.connection
import os
import pickle
import random
import signal
import stat
import sys
import time
from collections import deque
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable, Sized

from . import Guard, stacks
from .generators import Generators
from .loader_shell import fork_quietly

if TYPE_CHECKING:
    from .generators import Way

    # The digests of a twin's batches, and the marks of the dataset's state after them.
    Outcome = tuple[list[bytes], dict[Way, object]]

_SAMPLES, _FEWEST_BATCHES, _SECONDS = 64, 2, 2
_MOST_NOTED = 1 << 22
_HAS_WRITTEN = 77
WRITES = "its dataset writes files, so no batch can be made just to check it"
DIFFERS = "a new worker would make other batches, so the dataset keeps some state of its own"
_ONE_PASS_SAMPLERS = ("SequentialSampler", "RandomSampler", "DistributedSampler")


def _passes_once(loop: FrameType | None) -> bool:
    """Whether no index will come twice. Only a forked worker has its loader's frame to tell by."""
    while loop is not None and "loader" not in loop.f_code.co_varnames[:2]:
        loop = loop.f_back
    loader = loop and stacks.variables_of(loop).get("loader")
    if loader is None or loader.persistent_workers:
        return False
    batches, data = loader.batch_sampler, sys.modules["torch.utils.data"]
    is_plain = type(batches) is data.BatchSampler
    sampler = batches.sampler if is_plain else loader.sampler if batches is None else None
    return type(sampler) in [getattr(data, name) for name in _ONE_PASS_SAMPLERS] and not (
        vars(sampler).get("replacement") or vars(sampler).get("_num_samples")
    )


class Tasks:
    """Chooses the batches. If indices come again, past ones show whether a cache changes them."""

    def __init__(self, loop: FrameType, dataset: Sized) -> None:
        self.past: deque[object] = deque(maxlen=_SAMPLES)
        self.is_seen = bytearray(min(len(dataset), _MOST_NOTED) if _passes_once(loop) else 0)

    def note(self, task: list[int] | int) -> None:
        self.past.append(task)
        if self.is_seen:
            for index in task if isinstance(task, list) else [task]:
                self.is_seen[index % len(self.is_seen)] = 1

    def choose(self, may_be_new: bool) -> list[object]:
        last = self.past[-1]
        size = len(last) if type(last) is list else 0
        count = max(_SAMPLES // (size or 1), _FEWEST_BATCHES)
        indices = range(len(self.is_seen) * may_be_new)
        drawn = random.Random(0).sample(indices, min(len(indices), 100 * count * (size or 1)))
        new = [index for index in drawn if not self.is_seen[index]]
        tasks = [new[at : at + size] if size else new[at] for at in range(0, len(new), size or 1)]
        return [*tasks[:count]] or list(self.past)[-count:]


class _Digest(pickle.Pickler):
    def reducer_override(self, thing: Any) -> object:
        if not isinstance(thing, sys.modules["torch"].Tensor):
            return NotImplemented
        dense = thing.detach().to_dense().contiguous()
        data = ctypes.string_at(dense.data_ptr(), dense.numel() * dense.element_size())
        return tuple, ([str(dense.dtype), list(dense.shape), data],)


def _digest(thing: object) -> bytes:
    file = io.BytesIO()
    pickler = _Digest(file, 4)
    pickler.fast = True  # whether two equal parts are one object does not count
    pickler.dump(thing)
    return hashlib.sha256(file.getbuffer()).digest()


def _part_from_worker(kept: int) -> None:
    """A twin must not write files, move the worker's positions in them, or use its connections."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd == kept or not os.path.exists(f"/proc/self/fd/{fd}"):
            continue
        mode, flags = os.fstat(fd).st_mode, fcntl.fcntl(fd, fcntl.F_GETFL)
        if stat.S_ISREG(mode) and fd > 2 and not flags & (os.O_WRONLY | os.O_APPEND):
            own = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
            os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
        elif fd <= 2 or not (stat.S_ISCHR(mode) or stat.S_ISDIR(mode)):
            own = os.open(os.devnull, os.O_RDWR)
        else:
            continue
        os.dup2(own, fd)
        os.close(own)
    sys.modules["torch"].multiprocessing.set_sharing_strategy("file_descriptor")
    sys.dont_write_bytecode = True
    ctypes.CDLL(None).rankrun_exit_at_write(_HAS_WRITTEN)


def make_batches(
    loop: FrameType,
    roots: dict[str, object],
    tasks: list[object],
    has_room: Callable[[], bool] | None,
) -> Outcome:
    """With `has_room`, it may stop before the last of the tasks."""
    fetch = stacks.variables_of(loop)["fetcher"].fetch
    digests, until = [], time.monotonic() + _SECONDS
    for task in tasks:
        digests.append(_digest(fetch(task)))
        is_enough = len(digests) >= _FEWEST_BATCHES
        if has_room and is_enough and (time.monotonic() > until or not has_room()):
            break
    return digests, Generators(roots).marks()


def in_twin(make: Callable[[], Outcome], patience: float) -> Outcome | str:
    """Returns the outcome, or why there is none."""
    answers, to_worker = multiprocessing.connection.Pipe(duplex=False)
    state, own_pid = random.getstate(), os.getpid()
    pid = fork_quietly()
    if pid == 0:
        try:
            with Guard(BaseException) as guard:
                sys.modules["torch"].multiprocessing._prctl_pr_set_pdeathsig(signal.SIGKILL)
                _part_from_worker(to_worker.fileno())
                random.setstate(state)  # which a fork reseeds
                vars(sys.modules["os"])["getpid"] = lambda: own_pid  # or a dataset may start afresh
                to_worker.send(make())
            if guard.caught:
                to_worker.send(f"a batch that was to check it failed with {guard.caught}")
        finally:
            os._exit(0)
    to_worker.close()
    answer = None
    with answers, contextlib.suppress(EOFError):
        is_in_time = answers.poll(patience)
        answer = answers.recv() if is_in_time else "a batch that was to check it took too long"
    os.kill(pid, signal.SIGKILL)
    has_written = os.waitpid(pid, 0)[1] >> 8 == _HAS_WRITTEN
    return answer or (WRITES if has_written else "a batch that was to check it crashed")


def difference(old: Outcome, new: Outcome) -> str:
    (old_digests, old_marks), (new_digests, new_marks) = old, new
    differing = [way for way, mark in old_marks.items() if new_marks.get(way, mark) != mark]
    if old_digests != new_digests or any(len(way) == 1 for way in differing):  # a global generator
        return DIFFERS
    # A cache differs in its length, and so in all that it holds. One of numbers is no cache.
    lengths = {way[:-1] for way in differing if way[-1][0] == "length"}
    caches = {way for way in lengths if (*way, ("numbers", "")) not in old_marks}
    for way in differing:
        if not any(way[:depth] in caches for depth in range(len(way))):
            return f"a new worker would lose what is kept in {name_of(way)}"
    return ""


def name_of(way: Way) -> str:
    names = [str(key) for kind, key in way if kind in ("attribute", "global", "item")]
    return ".".join(names[:1] + names[1:][-3:])
