"""For --preload auto: imports the heavy libraries that a rank has imported, as far as that is safe.

They are taken in the rank's order, up to the first that would not come out as it did there. An
import cannot be undone, so a child that is thrown away finds that place.
"""

from __future__ import annotations

import importlib
import marshal
import mmap
import os
import re
import signal
import sys
import zlib
from contextlib import suppress
from types import ModuleType
from typing import Callable, TypedDict

# Libraries read these natively, which no Python code sees. Lightning sets the one that they do not.
_READ_NATIVELY = re.compile(
    "(?!PYTORCH_NVML_BASED_CUDA_CHECK)"
    "(OMP|GOMP|KMP|MKL|OPENBLAS|GOTO|NPY|NUMPY|TORCH|PYTORCH|ATEN|C10|CUDA|CUBLAS|CUDNN|NCCL|DNNL"
    "|ONEDNN|ARROW|JE|TF|FSSPEC)_|sys[.]"
)
# But these only once CUDA or a process group is started, which no image has.
_READ_LATER = re.compile("(CUDA|CUBLAS|NCCL|TORCH_NCCL)_")
_MAIN = {"__main__", "__mp_main__"}
_SECONDS_FOR_TRIAL = 600
_GENERATORS: dict[str, Callable[[ModuleType], object]] = {
    "random": lambda module: module.getstate(),
    "numpy.random": lambda module: (module.get_state()[1].tobytes(), module.get_state()[2]),
    "torch": lambda module: module.default_generator.get_state().tolist(),
}
script: str | None = None
_module: str | None = None  # if the script was run with -m
_read_by_imports: set[str] = set()
_variables_before: dict[str, str] = {}


class _Job(TypedDict):
    """As agent/imports.py saves it."""

    order: list[str]
    files: dict[str, str | None]
    own: set[str]
    patchers: dict[str, set[str]]  # of each module of the libraries that may be preloaded
    cpus: set[int]
    has_set_defaults: bool
    module: str | None
    threads: str | None  # the OMP_NUM_THREADS that it was started with
    changes: dict[str, tuple[int, int | bytes | None]]


def _is_read_at_import(name: str) -> bool:
    return bool(_READ_NATIVELY.match(name)) and not _READ_LATER.match(name)


def _generator_states() -> dict[str, object]:
    return {
        name: get(sys.modules[name]) for name, get in _GENERATORS.items() if name in sys.modules
    }


def _loaded_files() -> dict[str, str]:
    """A lazy module would load itself at any ordinary access."""
    files = {
        name: object.__getattribute__(module, "__dict__").get("__file__")
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType) and name not in _MAIN
    }
    return {name: file for name, file in files.items() if type(file) is str}


class _Trial:
    def __init__(self, job: _Job, why_not_forkable: Callable[[], str]) -> None:
        self.job, self.why_not_forkable = job, why_not_forkable
        self.cpus, self.variables = os.sched_getaffinity(0), set(os.environ)
        self.read: set[str] = set()
        self.read_by_each: list[set[str]] = []
        self.missing: set[str] = set()
        self.folders: list[str] = []

    def find_spec(self, name: str, *_: object) -> None:
        self.missing.add(name)

    def _watch(self) -> None:
        real: Callable[..., object] = type(os.environ).__getitem__

        def read(environ: object, name: str | bytes) -> object:
            if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):  # for a child process
                self.read.add(os.fsdecode(name))
            return real(environ, name)

        type(os.environ).__getitem__ = read  # type: ignore[method-assign,assignment]
        sys.meta_path.append(self)
        sys.addaudithook(
            lambda event, given: self.folders.append(given[0]) if event == "tempfile.mkdtemp" else 0
        )

    def _differences(self, place: int, new: dict[str, str]) -> list[str]:
        """From the rank's own import, or between one rank and the next."""
        files, own = self.job["files"], self.job["own"]
        found = [
            f"would take {name} from another file" for name in new if files.get(name) != new[name]
        ]
        found += [f"would not find {name}" for name in self.missing if files.get(name)]
        found += [f"imports your own {name}" for name in own.intersection(new)]
        for name, (set_at, checksum) in self.job["changes"].items():
            value = os.environb._data.get(os.fsencode(name))  # type: ignore[attr-defined]
            if set_at > place or checksum == (value and zlib.crc32(value)):
                continue
            if set_at < 0 and (name in self.read or _is_read_at_import(name)):
                found.append(f"reads {name}, which differs by rank or attempt")
            elif set_at >= 0 and (name in self.read or _READ_NATIVELY.match(name)):
                found.append(f"comes after the script sets {name}")
        if self.job["cpus"] != self.cpus and "OMP_NUM_THREADS" not in self.variables:
            found.append("would size its threads for other CPUs than the rank's")
        for folder in filter(os.path.exists, self.folders):  # the first rank to exit may remove it
            found.append("makes a temporary folder")
            with suppress(OSError):
                os.rmdir(folder)
        return found

    def _first_patched(self, loaded_by: dict[str, int]) -> tuple[int, str] | None:
        """What is imported after a patch may have kept it."""
        if self.job["has_set_defaults"] and "torch" in loaded_by:
            return loaded_by["torch"], "may see the script's default dtype or device"
        packages = {name.partition(".")[0] for name in sys.modules} - _MAIN
        for name, at in sorted(loaded_by.items(), key=lambda entry: entry[1]):
            for patcher in self.job["patchers"].get(name, ()):
                if self.job["files"].get(patcher) and patcher.partition(".")[0] not in packages:
                    return at, f"may see how {patcher} has patched {name}"
        return None

    def run(self) -> tuple[list[str], set[str], str]:
        """Returns the imports that are safe, the variables that they read, and why no more are."""
        self._watch()
        names: list[str] = []
        why = ""
        loaded_by = dict.fromkeys(_loaded_files(), -1)
        for place, name in enumerate(self.job["order"]):
            if name not in self.job["patchers"] or name in sys.modules:
                continue
            generators = _generator_states()
            self.read.clear()
            names.append(name)
            try:
                importlib.import_module(name)
            except BaseException as error:
                why = f"fails by itself with {type(error).__name__}"
                break
            self.read_by_each.append(set(self.read))
            new = {one: file for one, file in _loaded_files().items() if one not in loaded_by}
            loaded_by.update(dict.fromkeys(new, len(names) - 1))
            if not generators.items() <= _generator_states().items():
                why = "uses a global random generator"
            if "logging" in sys.modules and sys.modules["logging"].root.handlers:
                why = "configures logging"
            why = next(iter(self._differences(place, new)), why or self.why_not_forkable())
            if why:
                break
        safe = len(names) - bool(why)
        patched = self._first_patched(loaded_by)
        if patched and patched[0] + 1 < safe:
            safe, why = patched[0] + 1, patched[1]
        read = set().union(*self.read_by_each[:safe])
        return names[:safe], read, why and f"importing {names[safe]} {why}"


def _in_child(trial: _Trial) -> tuple[list[str], set[str], str]:
    with mmap.mmap(-1, 1 << 20) as answer:
        pid = os.fork()
        if pid == 0:
            try:
                os.setsid()
                os.nice(5)
                signal.alarm(_SECONDS_FOR_TRIAL)
                answer.write(marshal.dumps(trial.run()))
            finally:
                os.killpg(0, signal.SIGKILL)
        os.waitpid(pid, 0)
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-pid, 0)
        return (
            marshal.loads(answer) if answer[0] else ([], set(), "importing the libraries crashes")
        )


def changed_variable(environment: dict[str, str]) -> str:
    """One with which the imports might have come out otherwise. They may have set some."""
    for name in sorted({*environment, *_variables_before}):
        is_same = environment.get(name) in (_variables_before.get(name), os.environ.get(name))
        if not is_same and (name in _read_by_imports or _is_read_at_import(name)):
            return name
    return ""


def is_program(arguments: list[str], folder: str) -> bool:
    if arguments[:1] in (["-m"], []):
        return arguments[1:2] == [_module]
    return os.path.realpath(os.path.join(folder, arguments[0])) == os.path.realpath(script or "")


def learn(
    fd: int, why_not_forkable: Callable[[], str], variables: dict[str, str]
) -> tuple[bool, str]:
    """Returns whether it has imported anything, and what the user should know of the rest."""
    global script, _module, _variables_before
    with open(fd, "rb", closefd=False) as file:
        job = marshal.load(file)
    script, _module, _variables_before = job["files"].get("__main__"), job["module"], variables
    # A launcher inside the command sets this for its ranks.
    if job["threads"] and not {"numpy", "torch"} & sys.modules.keys():
        os.environ["OMP_NUM_THREADS"] = variables["OMP_NUM_THREADS"] = job["threads"]
    names, read, why = _in_child(_Trial(job, why_not_forkable))
    _read_by_imports.update(read)
    for name in names:
        importlib.import_module(name)
    effect = "it and later imports stay cold" if names else "restarts are cold"
    return bool(names), why and f"{why}, so {effect}"
