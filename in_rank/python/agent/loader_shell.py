"""Makes the process that a DataLoader knows a shell, whose child is the real worker.

The shell stays where a worker begins, so each fork of it is a fresh worker with the same queues.
It passes the rank's signals on, and ends as its worker does.
"""

from __future__ import annotations

import ctypes
import mmap
import multiprocessing.connection
import os
import resource
import signal
import sys
import warnings
from types import FrameType
from typing import Mapping, NoReturn

_NEEDED = {"dataset_kind", "index_queue", "data_queue", "done_event", "collate_fn", "init_fn"}
_KNOWN = _NEEDED | {"dataset", "dataset_holder", "auto_collation", "drop_last", "base_seed"}
_KNOWN |= {"worker_id", "num_workers", "persistent_workers", "shared_seed"}


class Shell:
    WANTS_SUCCESSOR = signal.SIGRTMAX

    def __init__(self) -> None:
        self.pid, self.parent = os.getpid(), os.getppid()
        self.rank = getattr(multiprocessing.parent_process(), "pid", 0)
        # All of the family see it. A successor writes its pid there before the other leaves.
        self.active = memoryview(mmap.mmap(-1, 4)).cast("i")
        self.to_successor, self.to_predecessor = multiprocessing.connection.Pipe()
        self.workers: list[int] = []

    def run(self) -> None:
        """Returns only in a worker, or if there cannot be one."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            if self._fork():
                try:
                    self._serve()
                finally:
                    if os.getpid() == self.pid:
                        os._exit(1)
            sys.modules["torch"].multiprocessing._prctl_pr_set_pdeathsig(signal.SIGKILL)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _fork(self) -> int:
        pid = fork_quietly()
        if not self.workers and not pid:
            self.active[0] = os.getpid()
        self.workers.append(pid or os.getpid())
        return pid

    def _serve(self) -> None:
        while os.getppid() == self.parent:
            got = signal.sigtimedwait(signal.valid_signals(), 5)
            if got is None:
                continue
            if got.si_signo == signal.SIGCHLD:
                self._reap()
            elif got.si_pid == self.rank:
                os.kill(self.active[0] or self.workers[0], got.si_signo)
            elif got.si_signo == self.WANTS_SUCCESSOR and got.si_pid == self.active[0]:
                try:
                    if not self._fork():
                        return
                except OSError as error:
                    self.to_predecessor.send(f"no new worker could start: {error.strerror}")

    def _reap(self) -> None:
        for pid in list(self.workers):
            has_ended, status = os.waitpid(pid, os.WNOHANG)
            if not has_ended:
                continue
            is_unproven = pid == self.workers[-1] and pid != self.active[0] != 0
            self.workers.remove(pid)
            if is_unproven:
                self.to_predecessor.send("a new worker ended before its first batch")
            elif status or self.active[0] in (0, pid):
                self._end(status)

    def _end(self, status: int) -> NoReturn:
        self.active[0] = 0  # which tells those that wait for their last batches to be fetched
        self.to_successor.send(None)
        if os.WIFEXITED(status):
            for pid in self.workers:
                signal.sigtimedwait([signal.SIGCHLD], 0 if os.waitpid(pid, os.WNOHANG)[0] else 1)
            os._exit(os.WEXITSTATUS(status))
        number = os.WTERMSIG(status)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        os.kill(self.pid, number)
        os._exit(1)


def fork_quietly() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def _has_threads() -> bool:
    """But for those of libraries that are ready for a fork: some end theirs then."""
    if len(os.listdir("/proc/self/task")) == 1:
        return False
    os.waitpid(fork_quietly() or os._exit(0), 0)
    names = []
    for thread in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{thread}/comm") as file:
            names.append(file.read())
    return len(names) - names.count("jemalloc_bg_thd\n") > 1


def obstacle(loop: FrameType, given: Mapping[str, object]) -> str:
    parameters = set(loop.f_code.co_varnames[: loop.f_code.co_argcount])
    if loop.f_globals["__name__"] != "torch.utils.data._utils.worker":
        return "it is not PyTorch's own DataLoader, and may keep state in its workers"
    if not _NEEDED <= parameters <= _KNOWN or "dataset" not in given:
        return "rankrun does not know the workers of this version of PyTorch"
    if given["dataset_kind"] != 0:
        return "an IterableDataset keeps its position in the worker"
    if hasattr(type(given["dataset"]), "state_dict"):
        return "the dataset has a state_dict, and so has state that would be lost"
    if not hasattr(ctypes.CDLL(None), "rankrun_exit_at_write"):
        return "a new worker cannot be checked without the journal's library"
    if sys.modules["torch"].cuda.is_initialized():
        return "its workers use CUDA"
    return "its workers have threads from their start, so they cannot fork" * _has_threads()
