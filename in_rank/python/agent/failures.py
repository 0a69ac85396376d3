"""Tells of the exception or sys.exit by which a process leaves.

As in stacks.py, nothing may be imported after a KeyboardInterrupt.
"""

from __future__ import annotations

import errno
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any

    from sitecustomize import Agent

_LONGEST_TRACEBACK = 16384
_PATH_VARIABLES = ("f", "name", "filename", "file", "filepath", "path", "checkpoint_file")
# torch.save and safetensors drop the errno.
_FAILED_WRITES = ("unexpected pos", "file write failed", "No space left", "quota exceeded")
_FORKSERVER_IS_GONE = 255  # what multiprocessing then gives as each child's status
_STATUS_AFTER_SIGINT = 130
_told_by_pid: set[int] = set()


def on_exit_call(agent: Agent, status: object, error: BaseException | None) -> None:
    if os.getpid() not in _told_by_pid and not (type(status) is bool and not status):
        error = SystemExit(status) if error is None and type(status) is str else error
        _tell(agent, "exiting", int.__and__(status, 0xFF) if isinstance(status, int) else 1, error)


def on_uncaught(agent: Agent, error: BaseException) -> None:
    trace = error.__traceback__
    # Native code, such as Qt's, prints the exceptions of its callbacks in the same way.
    was_caught = trace is not None and trace.tb_frame.f_back is not None
    if not (sys.flags.inspect or hasattr(sys, "ps1") or was_caught):
        _told_by_pid.add(os.getpid())
        status = _STATUS_AFTER_SIGINT if type(error) is KeyboardInterrupt else 1
        _tell(agent, "raised", status, error)


def _tell(agent: Agent, how: str, status: int, error: BaseException | None) -> None:
    facts: dict[str, object] = {"at": agent.core.now(), "status": status}
    try:
        if error is not None:
            _describe(agent, error, facts)
    finally:
        agent.send(how, **facts)


def _format(error: BaseException, trace: TracebackType | None) -> str:
    if type(error) is not KeyboardInterrupt:
        import traceback

        return "".join(traceback.format_exception(type(error), error, trace))
    text = "Traceback (most recent call last):\n"
    while trace is not None:
        code = trace.tb_frame.f_code
        text += f'  File "{code.co_filename}", line {trace.tb_lineno}, in {code.co_name}\n'
        trace = trace.tb_next
    return text + "KeyboardInterrupt"


def _describe(agent: Agent, error: BaseException, facts: dict[str, object]) -> None:
    trace = error.__traceback__
    while trace is not None and agent.part("stacks").is_warm_start(trace.tb_frame):
        trace = trace.tb_next
    text = _format(error, trace)
    half = _LONGEST_TRACEBACK // 2
    left_out = max(len(text) - _LONGEST_TRACEBACK, 0)
    facts.update(head=text[:half], left_out=left_out, tail=text[half + left_out :])
    facts.update(_failed_write(agent, error, text))
    facts.update(_dead_worker(agent, error))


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


def _dead_worker(agent: Agent, error: BaseException) -> dict[str, object]:
    """PyTorch says how a loader worker died only of its own child, so not under forkserver."""
    for frame in (frame for one in _chain(error) for frame in _frames_of(one)[:1]):
        if frame.f_code.co_name == "_try_get_data":
            for worker in agent.part("stacks").variables_of(agent, frame).get("failed_workers", ()):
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


def _paths_near(agent: Agent, errors: list[BaseException]) -> list[str]:
    """Innermost first."""
    paths: list[object] = [error.filename for error in errors if isinstance(error, OSError)]
    for error in errors:
        for frame in _frames_of(error):
            variables = agent.part("stacks").variables_of(agent, frame) or frame.f_globals.copy()
            paths += [_as_path(name, value) for name, value in variables.items()]
    return [os.path.abspath(path) for path in paths if type(path) is str and path[:1] != "<"]


def _failed_write(agent: Agent, error: BaseException, text: str) -> dict[str, object]:
    errors = _chain(error)
    numbers = {one.errno for one in errors if isinstance(one, OSError)}
    is_quota = errno.EDQUOT in numbers or "Disk quota exceeded" in text
    is_full = errno.ENOSPC in numbers or "No space left on device" in text
    if not is_quota and not is_full and not any(words in text for words in _FAILED_WRITES):
        return {}
    facts: dict[str, object] = {"write": "quota" if is_quota else "full" if is_full else "failed"}
    found = []
    for path in _paths_near(agent, errors)[:32]:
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
