"""Has a loader worker hand its work to a fresh one, between two batches, when the launcher asks.

It works on until its successor is ready or its room is used up, and goes on as before if that one
cannot take over.
"""

from __future__ import annotations

import multiprocessing.resource_sharer
import multiprocessing.util
import os
import queue
import sys
import time
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from . import Guard, send, stacks
from .generators import Generators
from .loader_shell import Shell, obstacle
from .renewal_check import DIFFERS, WRITES, Tasks, difference, in_twin, make_batches, name_of

# What a worker holds after so many batches, its successor would need too.
_BATCHES_TO_SETTLE = 2
# A successor may never be ready, as when worker_init_fn wants a lock that the old one holds.
_LONGEST_WAIT = 60
_LEAST_PATIENCE = 10.0  # with a twin
_READY = "ready"
_worker: Worker | None = None


def start(loop: FrameType) -> tuple[int, str]:
    """Returns the pid of this worker's new shell, or 0 and why it cannot have one."""
    global _worker
    given = stacks.variables_of(loop)
    why = obstacle(loop, given)
    if why:
        return 0, why
    worker = Worker(loop, given)
    send("loader_shell")
    worker.shell.run()
    given["index_queue"].get, _worker = worker.get, worker
    return worker.shell.pid, ""


def renew(least_growth: int, room: int) -> None:
    if _worker is not None:
        _worker.room, _worker.least_growth = room, least_growth


def _private_memory() -> int:
    name = "smaps_rollup" if os.path.exists("/proc/self/smaps_rollup") else "smaps"
    with open(f"/proc/self/{name}", "rb") as file:
        sizes = (line for line in file if line.startswith((b"Private_Dirty:", b"SwapPss:")))
        return sum(int(line.split()[1]) for line in sizes) << 10


class Worker:
    def __init__(self, loop: FrameType, given: dict[str, Any]) -> None:
        self.shell = Shell()
        self.real_get, self.results = given["index_queue"].get, given["data_queue"]
        self.is_done = given["done_event"].is_set
        self.roots = {name: given[name] for name in ("dataset", "collate_fn", "init_fn")}
        self.tasks = Tasks(loop, given["dataset"])
        self.patience, self.began_batch_at = _LEAST_PATIENCE, float("inf")
        self.batches, self.settled_size, self.growth = 0, 0, 0
        self.least_growth: int | None = None
        self.awaits_successor = self.has_failed = self.is_successor = False
        self.room, self.last_batch, self.waits_until = 0, 0, 0.0

    def get(self, timeout: float) -> object:
        """In place of the index queue's."""
        self.patience = max(self.patience, 20 * (time.monotonic() - self.began_batch_at))
        self.began_batch_at = float("inf")
        if self.shell.active[0] != os.getpid():
            self._take_over(sys._getframe(1))
        with Guard() as guard:
            self._between_batches(sys._getframe(1))
        if guard.caught:
            self._give_up(f"renewing one failed with {guard.caught}")
        if self._is_out_of_room():
            self.shell.to_successor.poll(min(timeout, 1))
            raise queue.Empty
        task = self.real_get(timeout=min(timeout, 0.01 if self.awaits_successor else 1))
        if type(task) is tuple:
            self.batches += 1
            self.began_batch_at = time.monotonic()
            self.tasks.note(task[1])
        return task

    def _is_out_of_room(self) -> bool:
        """The rank takes batches in order, so the other workers soon wait too."""
        is_waiting = self.awaits_successor and time.monotonic() < self.waits_until
        return is_waiting and self.batches >= self.last_batch

    def _between_batches(self, loop: FrameType) -> None:
        if self.settled_size < 0 and self.batches >= _BATCHES_TO_SETTLE:
            self.settled_size = _private_memory()
        if self.awaits_successor:
            if self.shell.to_successor.poll():
                self._hand_over(loop)
        elif self.least_growth is not None and not self.has_failed:
            least, self.least_growth = self.least_growth, None
            self.growth = _private_memory() - self.settled_size if self.settled_size >= 0 else 0
            if self.growth < least:
                send("not_renewed", growth=self.growth)
            elif sys.modules["torch"].cuda.is_initialized():
                self._give_up("its workers use CUDA")
            else:
                self.last_batch = self.batches + self.batches * self.room // self.growth
                self.waits_until = time.monotonic() + _LONGEST_WAIT
                self.awaits_successor = True
                os.kill(self.shell.pid, self.shell.WANTS_SUCCESSOR)

    def _give_up(self, why: str) -> None:
        if self.awaits_successor:
            self.shell.to_successor.send(None)
        self.awaits_successor, self.has_failed = False, True
        if self.is_successor and why == DIFFERS:
            why += "; an earlier renewal passed the same check, and may have changed some"
        send("left_alone", why=why, dataset=type(self.roots["dataset"]).__name__)

    def _has_sent_all(self) -> bool:
        """Or a batch of this epoch could arrive after its successor's first of the next."""
        queue = self.results
        return queue._thread is None or (not queue._buffer and bool(queue._notempty._waiters))

    def _has_room(self) -> bool:
        return _private_memory() < self.room

    def _hand_over(self, loop: FrameType) -> None:
        successor, torch = self.shell.to_successor, sys.modules["torch"]
        problem = successor.recv()
        if problem != _READY:
            return self._give_up(problem)
        while not self._has_sent_all():
            if self.is_done():
                return
            time.sleep(0.001)
        # The manager of shared files removes them all once no process is connected to it.
        token = torch.UntypedStorage(1)
        has_manager = torch.multiprocessing.get_sharing_strategy() == "file_system"
        generators = Generators(self.roots)
        opaque = generators.find_opaque()
        if opaque:
            return self._give_up(f"{name_of(opaque)} has state that cannot be carried")
        for may_be_new in (True, False):  # a cache on disk has the past samples already
            tasks = self.tasks.choose(may_be_new)
            make = partial(make_batches, loop, self.roots, tasks, self._has_room)
            own = in_twin(make, self.patience)
            if own != WRITES:
                break
        if isinstance(own, str):
            return self._give_up(own)
        shared = token._share_filename_cpu_() if has_manager else None
        successor.send((generators.save(), shared, tasks[: len(own[0])], own, self.patience))
        problem = successor.recv()
        del token
        self._give_up(problem) if problem else self._leave()

    def _take_over(self, loop: FrameType) -> None:
        with Guard(BaseException):
            problem = self._check_against_predecessor(loop)
            if not problem:
                self.settled_size, self.is_successor = -1, True
                self.shell.active[0] = os.getpid()
            self.shell.to_predecessor.send(problem)
        if self.shell.active[0] != os.getpid():
            os._exit(1)

    def _check_against_predecessor(self, loop: FrameType) -> str:
        if stacks.variables_of(loop).get("init_exception") is not None:
            return "worker_init_fn failed in a new worker"
        generators = Generators(self.roots)
        self.shell.to_predecessor.send(_READY)
        saved, token, tasks, old, self.patience = self.shell.to_predecessor.recv()
        if not generators.restore(saved):
            return "a random generator is in something that a new worker lacks"
        new = in_twin(partial(make_batches, loop, self.roots, tasks, None), self.patience)
        problem = new if isinstance(new, str) else difference(old, new)
        if token and not problem:
            sys.modules["torch"].UntypedStorage._new_shared_filename_cpu(*token)
        return problem

    def _leave(self) -> NoReturn:
        """The rank fetches a batch's descriptors from the process that made it."""
        try:
            send("renewed", growth=self.growth)
            sharer = multiprocessing.resource_sharer._resource_sharer  # type: ignore[attr-defined]
            while sharer._cache and self.shell.active[0]:
                time.sleep(0.01)
            sharer.stop()
            multiprocessing.util._exit_function()  # type: ignore[attr-defined]
            multiprocessing.util._flush_std_streams()  # type: ignore[attr-defined]
        finally:
            os._exit(0)
