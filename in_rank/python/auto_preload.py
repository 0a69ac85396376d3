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
_LEVEL_WARNING = 30
_MOST_NAMED = 6
# Native libraries read these when they are loaded, which no Python code sees.
_READ_NATIVELY = re.compile(r"(OMP|GOMP|KMP|MKL|OPENBLAS|NUMEXPR|TORCH|PYTORCH|ATEN|TF)_")
_PREFIX = re.compile("[A-Z]{2,}")
_GENERATORS: dict[str, Callable[[Any], object]] = {
    "random": lambda module: module.getstate(),
    "numpy.random": lambda module: (module.get_state()[1].tobytes(), module.get_state()[2]),
    "torch": lambda module: module.default_generator.get_state().tolist(),
}

left_out: set[str] = set()


class _LeftOut(BaseException):
    """No module's `except ImportError` may take it for a missing package."""


def _checksum(name: str) -> int | bytes | None:
    value = os.environb.get(os.fsencode(name))
    return value and zlib.crc32(value)


def _generator_states(loading: list[str]) -> dict[str, object]:
    """Of the global ones that exist by now. Asking a half-imported PyTorch would crash it."""
    states = {}
    for name in _GENERATORS.keys() - loading:
        with suppress(Exception):
            states[name] = _GENERATORS[name](sys.modules[name])
    return states


def _root_logger() -> object:
    root = getattr(sys.modules.get("logging"), "root", None)
    return (root.level, root.handlers[:]) if root else (_LEVEL_WARNING, [])


def _stream_references() -> dict[str, int]:
    return {f"sys.{name}": sys.getrefcount(getattr(sys, name)) for name in ("stdout", "stderr")}


class _Trial:
    def __init__(self, modules: list[str], why_not_forkable: Callable[[], str]) -> None:
        self.places = {name: at for at, name in reversed(list(enumerate(modules)))}
        self.why_not_forkable = why_not_forkable
        self.loading: list[str] = []
        self.readers: dict[str, set[str]] = {}
        # Why each module must be left out; nothing if it fails, or only imports one that must.
        self.found: dict[str, str] = {}
        self.scanners: dict[str, set[str]] = {}  # with the prefixes that they may look for
        self.temp_folders: dict[str, str] = {}
        self.holdings = self._holdings()
        self.generators, self.logger = _generator_states([]), _root_logger()
        self.references = _stream_references()

    def _holdings(self) -> tuple[object, ...]:
        children = f"/proc/self/task/{os.getpid()}/children"
        with open(children if os.path.exists(children) else os.devnull) as file:
            return os.listdir("/proc/self/task"), os.listdir("/proc/self/fd"), file.read()

    def _check_shared_state(self) -> None:
        """Done ahead of the script, these would change what its own settings lead to."""
        generators = _generator_states(self.loading)
        logger, references = _root_logger(), _stream_references()
        for module in self.loading[-1:]:
            if any(self.generators.get(name, state) != state for name, state in generators.items()):
                self.found.setdefault(module, "uses a global random generator")
            if logger != self.logger:
                self.found.setdefault(module, "configures logging")
            for stream, count in references.items():
                if count > self.references[stream]:
                    self.readers.setdefault(stream, set()).add(module)
        self.generators, self.logger, self.references = generators, logger, references

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "tempfile.mkdtemp" and self.loading:
            self.temp_folders[arguments[0]] = self.loading[-1]

    def _scan(self, real: Any, variables: Any) -> Any:
        frame: Any = sys._getframe(2)
        while frame.f_code.co_name == "__iter__":
            frame = frame.f_back
        if self.loading and frame.f_code.co_name != "copy":
            texts = (*frame.f_code.co_consts, *frame.f_locals.values())
            found = (_PREFIX.match(text) for text in texts if type(text) is str)
            prefixes = {match[0] for match in found if match} or {""}
            self.scanners.setdefault(self.loading[-1], set()).update(prefixes)
        return real(variables)

    def _check(self) -> None:
        self._check_shared_state()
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
            if spec.name in _GENERATORS:
                self.generators = _generator_states(self.loading)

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
        scan = variables.__iter__
        variables.__iter__ = lambda *arguments: self._scan(scan, *arguments)
        sys.addaudithook(self._audit)
        for name in sorted(self.places, key=self.places.__getitem__):
            if name and name not in left_out and name not in self.found:
                try:
                    importlib.import_module(name)
                except BaseException:
                    self.found.setdefault(name, "")
        for variable, (place, checksum) in changes.items():
            if checksum != _checksum(variable):
                self._blame_readers(variable, place)
        for folder, name in self.temp_folders.items():
            if os.path.exists(folder):  # which the first rank to exit might remove
                self.found.setdefault(name, "makes a temporary folder")
                with suppress(OSError):
                    os.rmdir(folder)
        return self.found

    def _blame_readers(self, variable: str, place: int) -> None:
        later = [name for name, at in self.places.items() if name and at >= place]
        readers = self.readers.get(variable, set())
        if place >= 0 and not variable.startswith(("sys.", "RANKRUN_")):  # the script has set it
            readers = readers | {
                name for name, starts in self.scanners.items() if variable.startswith((*starts,))
            }
        for name in readers.intersection(later):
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


def _describe(notes: dict[str, list[str]], modules: list[str]) -> str:
    reasons = "; ".join(f"{names[0]} {why}" for why, names in notes.items() if why)
    packages = [name for name in dict.fromkeys(modules) if name in left_out and "." not in name]
    cold = ", ".join(packages[:_MOST_NAMED]) or "such modules"
    return reasons and f"{reasons}; so {cold} and all that import them stay cold"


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
            return new, _describe(notes, [name for name in modules if name not in own])
        left_out.update(found)
        for name, why in found.items():
            notes.setdefault(why, []).append(name)
    left_out.update(modules)
    return [], "the job's modules could not be imported by themselves, and stay cold"
