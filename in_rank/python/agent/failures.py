"""Tells of the exception or sys.exit by which a process leaves."""

from __future__ import annotations

import errno
import io
import os
import sys
import time
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from sitecustomize import Agent

_LONGEST_TRACEBACK = 16384
# A signal handler of the job's may raise at any point, as PyTorch's does when a worker has died.
_MOST_TRIES = 3
_PATH_VARIABLES = ("f", "name", "filename", "file", "filepath", "path", "checkpoint_file")
# torch.save and safetensors drop the errno.
_FAILED_WRITES = ("unexpected pos", "file write failed", "No space left", "quota exceeded")
_FORKSERVER_IS_GONE = 255  # what multiprocessing then gives as each child's status
_told_by_pid: set[int] = set()


def on_excepthook(agent: Agent, error: BaseException) -> None:
    # Libraries also call the hook just to print an exception that they have caught.
    if getattr(sys, "last_value", None) is error:
        _tell_uncaught(agent, error)


def on_exit(agent: Agent) -> None:
    """Covers a script that replaced sys.excepthook without chaining."""
    _tell_uncaught(agent, sys.last_value)


def on_exit_call(agent: Agent, status: object) -> None:
    """Covers `except Exception: log(); sys.exit(1)`, which no excepthook sees."""
    if os.getpid() not in _told_by_pid:
        error = sys.exc_info()[1] or (SystemExit(status) if type(status) is str else None)
        _tell(agent, "exiting", status & 0xFF if isinstance(status, int) else 1, error)


def _tell_uncaught(agent: Agent, error: BaseException | None) -> None:
    trace = error.__traceback__ if error is not None else None
    # pytest and consoles set last_value too, but for exceptions that a caller caught.
    was_caught = trace is not None and trace.tb_frame.f_back is not None
    is_warm = trace is not None and "_THIS_MODULE" in getattr(
        trace.tb_frame.f_back, "f_globals", ()
    )
    goes_on = sys.flags.inspect or hasattr(sys, "ps1") or (was_caught and not is_warm)
    if not goes_on and os.getpid() not in _told_by_pid:
        _told_by_pid.add(os.getpid())
        _tell(agent, "raised", 1, error)


def _tell(agent: Agent, how: str, status: int, error: BaseException | None) -> None:
    facts: dict[str, object] = {"at": time.clock_gettime(time.CLOCK_MONOTONIC), "status": status}
    try:
        for _ in range(_MOST_TRIES if error is not None else 0):
            with suppress(Exception):
                _describe(error, facts)
                break
    finally:
        agent.send(how, **facts)


def _describe(error: Any, facts: dict[str, object]) -> None:
    import traceback

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    half = _LONGEST_TRACEBACK // 2
    left_out = max(len(text) - _LONGEST_TRACEBACK, 0)
    facts.update(head=text[:half], left_out=left_out, tail=text[half + left_out :])
    facts.update(_failed_write(error, text))
    facts.update(_dead_worker(error))


def _chain(error: BaseException | None) -> list[BaseException]:
    errors: list[BaseException] = []
    while error is not None and len(errors) < 8:
        errors.append(error)
        error = error.__cause__ or error.__context__
    return errors


def _frames_of(error: BaseException) -> list[FrameType]:
    """Innermost first."""
    frames, trace = [], error.__traceback__
    while trace is not None:
        frames.append(trace.tb_frame)
        trace = trace.tb_next
    return frames[::-1]


def _dead_worker(error: BaseException) -> dict[str, object]:
    """PyTorch says how a loader worker died only of its own child, so not under forkserver."""
    for frame in (frame for one in _chain(error) for frame in _frames_of(one)[:1]):
        if frame.f_code.co_name == "_try_get_data":
            for worker in frame.f_locals.get("failed_workers", ()):
                if worker.exitcode != _FORKSERVER_IS_GONE:
                    signal, status = max(-worker.exitcode, 0), max(worker.exitcode, 0)
                    return {"worker": worker.pid, "worker_signal": signal, "worker_status": status}
    return {}


def _as_path(name: str, value: Any) -> object:
    """Only for types of the standard library, so that no code of the user's runs."""
    if type(value) in (io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper, io.FileIO):
        return value.name if getattr(value, "mode", "r") not in ("r", "rb") else None
    is_path = type(value) is str or type(value).__module__.split(".")[0] == "pathlib"
    return str(value) if is_path and name in _PATH_VARIABLES else None


def _paths_near(errors: list[BaseException]) -> list[str]:
    """Innermost first."""
    paths: list[object] = [error.filename for error in errors if isinstance(error, OSError)]
    for error in errors:
        for frame in _frames_of(error):
            paths += [_as_path(name, value) for name, value in list(frame.f_locals.items())]
    return [os.path.abspath(path) for path in paths if type(path) is str and path[:1] != "<"]


def _failed_write(error: BaseException, text: str) -> dict[str, object]:
    errors = _chain(error)
    numbers = {one.errno for one in errors if isinstance(one, OSError)}
    is_quota = errno.EDQUOT in numbers or "Disk quota exceeded" in text
    is_full = errno.ENOSPC in numbers or "No space left on device" in text
    if not is_quota and not is_full and not any(words in text for words in _FAILED_WRITES):
        return {}
    facts: dict[str, object] = {"write": "quota" if is_quota else "full" if is_full else "failed"}
    found = []
    for path in _paths_near(errors)[:32]:
        folder = os.path.realpath(os.path.dirname(path))
        if os.path.isdir(folder):
            space = os.statvfs(folder)
            found.append((not os.path.exists(path), space.f_bavail * space.f_frsize, path, folder))
    if found:
        _, free, path, mount = min(found, key=lambda one: (one[1], one[0]))
        space = os.statvfs(mount)
        while not os.path.ismount(mount):
            mount = os.path.dirname(mount)
        has_no_inodes = space.f_files > 0 and space.f_favail == 0
        size = space.f_blocks * space.f_frsize
        facts.update(path=path, mount=mount, free=free, size=size, no_inodes=int(has_no_inodes))
    return facts
