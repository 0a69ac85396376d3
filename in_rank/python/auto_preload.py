"""For --preload auto: finds out which of a rank's modules can be imported before it is forked.

An import cannot be undone, so it is tried in a child that is thrown away. That is repeated without
the unsafe modules and all that import them, until nothing more has to be left out.
"""

from __future__ import annotations

import ctypes
import importlib
import marshal
import mmap
import os
import re
import signal
import sys
import zlib
from contextlib import suppress
from typing import Any, Callable

_MOST_TRIALS = 6
_SECONDS_PER_TRIAL = 600
_LONGEST_ANSWER = 16 << 20
_PR_SET_CHILD_SUBREAPER = 36
# Native libraries read these when they are loaded, which no Python code sees.
_READ_NATIVELY = re.compile(r"(OMP|GOMP|KMP|MKL|OPENBLAS|NUMEXPR|TORCH|PYTORCH|ATEN|TF)_")

left_out: set[str] = set()


class _LeftOut(BaseException):
    """No module's `except ImportError` may take it for a missing package."""


def _checksum(name: str) -> int | bytes | None:
    value = os.environb.get(os.fsencode(name))
    return value and zlib.crc32(value)


class _Trial:
    def __init__(self, modules: list[str], why_not_forkable: Callable[[], str]) -> None:
        self.places = {name: at for at, name in reversed(list(enumerate(modules)))}
        self.why_not_forkable = why_not_forkable
        self.loading: list[str] = []
        self.readers: dict[str, set[str]] = {}
        # Why each module must be left out; nothing if it fails, or only imports one that must.
        self.found: dict[str, str] = {}
        self.holdings = self._holdings()

    def _holdings(self) -> tuple[object, ...]:
        children = f"/proc/self/task/{os.getpid()}/children"
        with open(children if os.path.exists(children) else os.devnull) as file:
            return os.listdir("/proc/self/task"), os.listdir("/proc/self/fd"), file.read()

    def _check(self) -> None:
        if self._holdings() != self.holdings:
            reason = self.why_not_forkable()
            self.holdings = self._holdings()
            if reason and self.loading:
                self.found.setdefault(self.loading[-1], reason)

    def _load(self, real: Any, spec: Any) -> Any:
        if spec.name in left_out:
            for name in self.loading:
                self.found.setdefault(name, "")
            raise _LeftOut
        self._check()
        self.loading.append(spec.name)
        try:
            return real(spec)
        finally:
            self._check()
            self.loading.pop()

    def _read(self, real: Any, variables: Any, name: Any) -> Any:
        # A copy of the whole environment is for a child process.
        is_copy = sys._getframe(2).f_code.co_name in ("__iter__", "copy")
        if self.loading and not is_copy:
            self.readers.setdefault(os.fsdecode(name), set()).add(self.loading[-1])
        return real(variables, name)

    def run(self, changes: dict[str, tuple[int, object]]) -> dict[str, str]:
        machinery: Any = sys.modules["_frozen_importlib"]
        variables: Any = type(os.environ)
        load, read = machinery._load_unlocked, variables.__getitem__
        machinery._load_unlocked = lambda spec: self._load(load, spec)
        variables.__getitem__ = lambda *arguments: self._read(read, *arguments)
        for name in sorted(self.places, key=self.places.__getitem__):
            if name and name not in left_out and name not in self.found:
                try:
                    importlib.import_module(name)
                except BaseException:
                    self.found.setdefault(name, "")
        for variable, (place, checksum) in changes.items():
            if checksum != _checksum(variable):
                self._blame_readers(variable, place)
        return self.found

    def _blame_readers(self, variable: str, place: int) -> None:
        later = [name for name, at in self.places.items() if name and at >= place]
        for name in self.readers.get(variable, set()).intersection(later):
            self.found.setdefault(name, f"reads {variable}")
        if _READ_NATIVELY.match(variable):
            for name in later:
                file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
                if file.endswith(".so") and "-packages/" in file:
                    self.found.setdefault(name, f"is loaded after the script sets {variable}")


def _end_children() -> None:
    """All are from a trial, and a daemon's children fall to us in turn."""
    with suppress(ChildProcessError):
        while True:
            for pid in filter(str.isdigit, os.listdir("/proc")):
                with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
                    if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(pid), signal.SIGKILL)
            os.waitpid(-1, 0)


def _try(trial: Callable[[], dict[str, str]]) -> dict[str, str] | None:
    with mmap.mmap(-1, _LONGEST_ANSWER) as answer:  # a daemon could hold a pipe open
        pid = os.fork()
        if pid == 0:
            try:
                os.setsid()
                os.nice(5)
                signal.alarm(_SECONDS_PER_TRIAL)
                ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # to notice daemons
                for stream in (0, 1, 2):
                    os.dup2(os.open(os.devnull, os.O_RDWR), stream)
                answer.write(marshal.dumps(trial()))
            finally:
                os.killpg(0, signal.SIGKILL)
        os.waitpid(pid, 0)
        _end_children()
        return marshal.loads(answer) if answer[0] else None


def learn(fd: int, new_checker: Callable[[], Callable[[], str]]) -> tuple[list[str], str]:
    """Returns the modules to import, and what the user should know of the rest."""
    with open(fd, "rb", closefd=False) as file:
        modules, own, changes = marshal.load(file)
    left_out.update(own)
    notes: dict[str, list[str]] = {}
    for _ in range(_MOST_TRIALS):
        new = [
            name for name in modules if name and name not in sys.modules and name not in left_out
        ]
        found = _try(lambda: _Trial(modules, new_checker()).run(changes)) if new else {}
        if found is None:
            break
        found = {name: why for name, why in found.items() if name not in left_out}
        if not found:
            return new, "; ".join(f"{names[0]} {why}" for why, names in notes.items() if why)
        left_out.update(found)
        for name, why in found.items():
            notes.setdefault(why, []).append(name)
    left_out.update(modules)
    return [], "the job's modules could not be imported by themselves"
