"""Tells of the exception or sys.exit by which a process leaves.

A job may catch a SystemExit and go on, so that is told without an import or any code of the user's.
So is a KeyboardInterrupt, for the reason in stacks.py.
"""

from __future__ import annotations

import errno
import io
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from sitecustomize import Agent

_LONGEST_TRACEBACK = 16384
_PATH_VARIABLES = ("f", "name", "filename", "file", "filepath", "path", "checkpoint_file")
# torch.save and safetensors drop the errno.
_FAILED_WRITES = ("unexpected pos", "file write failed", "No space left", "quota exceeded")
_FORKSERVER_IS_GONE = 255  # what multiprocessing then gives as each child's status
_STATUS_AFTER_SIGINT = 130
_DURING_HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"
_OUTERMOST_FUNCTIONS = {"<module>", "_run_module_as_main"}
_FUNCTIONS_ON_THE_WAY_OUT = {"__del__", "_exit_function", "_shutdown"}
_told_by_pid: set[int] = set()


def on_exit_call(agent: Agent, status: object, error: BaseException | None) -> None:
    if os.getpid() not in _told_by_pid and not (type(status) is bool and not status):
        error = SystemExit(status) if error is None and type(status) is str else error
        agent.after(1, "exit", lambda: _see_if_it_went_on(agent))
        _tell(agent, "exiting", int.__and__(status, 0xFF) if isinstance(status, int) else 1, error)


def _see_if_it_went_on(agent: Agent) -> None:
    functions = [frame.f_code.co_name for frame in agent.part("stacks").main_frames(agent, 10000)]
    handled: Any = sys._current_exceptions()[agent.core.main_thread()]  # from 3.10 on
    errors = _chain(handled[1] if type(handled) is tuple else handled)
    if functions[-1] not in _OUTERMOST_FUNCTIONS or _FUNCTIONS_ON_THE_WAY_OUT & {*functions}:
        return
    if all(isinstance(error, Exception) for error in errors):
        agent.send("went_on")
    else:
        agent.after(1, "exit", lambda: _see_if_it_went_on(agent))


def on_uncaught(agent: Agent, error: BaseException) -> None:
    trace = error.__traceback__
    # Native code, such as Qt's, prints the exceptions of its callbacks in the same way.
    was_caught = trace is not None and trace.tb_frame.f_back is not None
    if not (sys.flags.inspect or hasattr(sys, "ps1") or was_caught):
        _told_by_pid.add(os.getpid())
        status = _STATUS_AFTER_SIGINT if type(error) is KeyboardInterrupt else 1
        _tell(agent, "raised", status, error)


def _tell(agent: Agent, how: str, status: int, error: BaseException | None) -> None:
    facts: dict[str, object] = {"at": time.monotonic(), "status": status}
    try:
        if error is not None:
            _describe(agent, error, how == "raised", facts)
    finally:
        agent.send(how, **facts)


def _last_line(agent: Agent, error: BaseException) -> str:
    kind = type(error)
    file = getattr(getattr(kind.__str__, "__code__", None), "co_filename", None)
    is_users = agent.part("stacks").is_users(agent, file)
    message = BaseException.__str__(error) if is_users else str(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    return f"{module}{kind.__qualname__}{message and ': '}{message}\n"


def _plain_traceback(agent: Agent, error: BaseException) -> str:
    stacks, text, trace = agent.part("stacks"), "", error.__traceback__
    while trace is not None:
        code, line = trace.tb_frame.f_code, trace.tb_lineno or 0
        if not stacks.is_warm_start(trace.tb_frame):
            source = "".join(stacks.lines_up_to(code.co_filename, line)[:1]).strip()
            text += f'  File "{code.co_filename}", line {line}, in {code.co_name}\n'
            text += source and f"    {source}\n"
        trace = trace.tb_next
    return (text and f"Traceback (most recent call last):\n{text}") + _last_line(agent, error)


def _format(agent: Agent, error: BaseException, is_uncaught: bool) -> str:
    if not is_uncaught or type(error) is KeyboardInterrupt:
        tracebacks = [_plain_traceback(agent, one) for one in reversed(_chain(error))]
        return _DURING_HANDLING.join(tracebacks)
    import traceback

    trace = error.__traceback__
    while trace is not None and agent.part("stacks").is_warm_start(trace.tb_frame):
        trace = trace.tb_next
    return "".join(traceback.format_exception(type(error), error, trace))


def _describe(
    agent: Agent, error: BaseException, is_uncaught: bool, facts: dict[str, object]
) -> None:
    text = _format(agent, error, is_uncaught)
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
