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

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, NoReturn

    from sitecustomize import Agent

# What a worker holds after so many batches, its successor would need too.
_BATCHES_TO_SETTLE = 2
# A successor may never be ready, as when worker_init_fn wants a lock that the old one holds.
_LONGEST_WAIT = 60
_LEAST_PATIENCE = 10.0  # with a twin
_READY = "ready"
current: Worker | None = None


def renew(agent: Agent, least_growth: str, room: str) -> None:
    if current is not None:
        current.room, current.least_growth = int(room), int(least_growth)


def _private_memory() -> int:
    name = "smaps_rollup" if os.path.exists("/proc/self/smaps_rollup") else "smaps"
    with open(f"/proc/self/{name}", "rb") as file:
        sizes = (line for line in file if line.startswith((b"Private_Dirty:", b"SwapPss:")))
        return sum(int(line.split()[1]) for line in sizes) << 10


class Worker:
    def __init__(self, agent: Agent, shell: Any, loop: FrameType, given: dict[str, Any]) -> None:
        self.agent, self.shell = agent, shell
        self.real_get, self.results = given["index_queue"].get, given["data_queue"]
        self.is_done = given["done_event"].is_set
        self.roots = {name: given[name] for name in ("dataset", "collate_fn", "init_fn")}
        self.check = agent.part("renewal_check")
        self.tasks = self.check.Tasks(agent, loop, given["dataset"])
        self.fetch: Any = None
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
            self._take_over(self._variables_of(sys._getframe(1)))
        try:
            self._between_batches(sys._getframe(1))
        except Exception as error:
            self._give_up(f"renewing one failed with {type(error).__name__}")
        if self._is_out_of_room():
            self.shell.to_successor.poll(min(timeout, 1))
            raise queue.Empty
        task = self.real_get(timeout=min(timeout, 0.01 if self.awaits_successor else 1))
        if type(task) is tuple:
            self.batches += 1
            self.began_batch_at = time.monotonic()
            self.tasks.note(task[1])
        return task

    def _variables_of(self, loop: FrameType) -> dict[str, Any]:
        variables: dict[str, Any] = self.agent.part("stacks").variables_of(self.agent, loop)
        self.fetch = getattr(variables.get("fetcher"), "fetch", None)
        return variables

    def _is_out_of_room(self) -> bool:
        """The rank takes batches in order, so the other workers soon wait too."""
        is_waiting = self.awaits_successor and time.monotonic() < self.waits_until
        return is_waiting and self.batches >= self.last_batch

    def _between_batches(self, loop: FrameType) -> None:
        if self.settled_size < 0 and self.batches >= _BATCHES_TO_SETTLE:
            self.settled_size = _private_memory()
        if self.awaits_successor:
            if self.shell.to_successor.poll():
                self._variables_of(loop)
                self._hand_over()
        elif self.least_growth is not None and not self.has_failed:
            least, self.least_growth = self.least_growth, None
            self.growth = _private_memory() - self.settled_size if self.settled_size >= 0 else 0
            if self.growth < least:
                self.agent.send("not_renewed", growth=self.growth)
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
        if self.is_successor and why == self.check.DIFFERS:
            why += "; an earlier renewal passed the same check, and may have changed some"
        self.agent.send("left_alone", why=why, dataset=type(self.roots["dataset"]).__name__)

    def _has_sent_all(self) -> bool:
        """Or a batch of this epoch could arrive after its successor's first of the next."""
        queue = self.results
        return queue._thread is None or (not queue._buffer and bool(queue._notempty._waiters))

    def _hand_over(self) -> None:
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
        generators = self.agent.part("generators").Generators(self.agent, self.roots)
        opaque = generators.find_opaque()
        if opaque:
            return self._give_up(f"{self.check.name_of(opaque)} has state that cannot be carried")
        for may_be_new in (True, False):  # a cache on disk has the past samples already
            tasks = self.tasks.choose(may_be_new)
            own = self.check.try_twin(self, tasks, lambda: _private_memory() < self.room)
            if own != self.check.WRITES:
                break
        if type(own) is str:
            return self._give_up(own)
        shared = token._share_filename_cpu_() if has_manager else None
        successor.send((generators.save(), shared, tasks[: len(own[0])], own, self.patience))
        problem = successor.recv()
        del token
        self._give_up(problem) if problem else self._leave()

    def _take_over(self, variables: dict[str, Any]) -> None:
        predecessor = self.shell.to_predecessor
        try:
            if variables.get("init_exception") is not None:
                predecessor.send("worker_init_fn failed in a new worker")
                os._exit(1)
            generators = self.agent.part("generators").Generators(self.agent, self.roots)
            predecessor.send(_READY)
            saved, token, tasks, old, self.patience = predecessor.recv()
            if not generators.restore(saved):
                predecessor.send("a random generator is in something that a new worker lacks")
                os._exit(1)
            new = self.check.try_twin(self, tasks)
            problem = new if type(new) is str else self.check.difference(old, new)
            if problem:
                predecessor.send(problem)
                os._exit(1)
            if token:
                sys.modules["torch"].UntypedStorage._new_shared_filename_cpu(*token)
            self.settled_size, self.is_successor = -1, True
        except BaseException:
            os._exit(1)
        self.shell.active[0] = os.getpid()
        predecessor.send("")

    def _leave(self) -> NoReturn:
        """The rank fetches a batch's descriptors from the process that made it."""
        try:
            self.agent.send("renewed", growth=self.growth)
            sharer = multiprocessing.resource_sharer._resource_sharer  # type: ignore[attr-defined]
            while sharer._cache and self.shell.active[0]:
                time.sleep(0.01)
            sharer.stop()
            multiprocessing.util._exit_function()  # type: ignore[attr-defined]
            multiprocessing.util._flush_std_streams()  # type: ignore[attr-defined]
        finally:
            os._exit(0)
