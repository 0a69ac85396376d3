"""Reports the exception or sys.exit by which a process leaves.

A job may catch a SystemExit and go on, so that is sent without an import or any code of the user's.
So is a KeyboardInterrupt, for the reason in stacks.py.
"""

from __future__ import annotations

import os
import sys
import time

from . import TYPE_CHECKING, Guard, allocators, file_faults, send, stacks
from .turns import after

if TYPE_CHECKING:
    from types import TracebackType

_LONGEST_TRACEBACK = 16384
_FORKSERVER_IS_GONE = 255  # what multiprocessing then gives as each child's status
_STATUS_AFTER_SIGINT = 130
_DURING_HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"
_OUTERMOST_FUNCTIONS = {"<module>", "_run_module_as_main"}
_FUNCTIONS_ON_THE_WAY_OUT = {"__del__", "_exit_function", "_shutdown"}
_pids_that_raised: set[int] = set()


def on_exit_call(status: object, error: BaseException | None) -> None:
    if os.getpid() not in _pids_that_raised and not (type(status) is bool and not status):
        error = SystemExit(status) if error is None and type(status) is str else error
        after(1, "exit", _check_if_it_went_on)
        _send_failure("exiting", int.__and__(status, 0xFF) if isinstance(status, int) else 1, error)


def on_leaving_group(error: BaseException) -> None:
    """As in a `finally`. Its peers may fail, or time out, before the exception comes to light."""
    _send_failure("unwinding", 1, error)


def _check_if_it_went_on() -> None:
    functions = [frame.f_code.co_name for frame in stacks.main_frames(10000)]
    errors = _chain(stacks.being_handled())
    if functions[-1] not in _OUTERMOST_FUNCTIONS or _FUNCTIONS_ON_THE_WAY_OUT & {*functions}:
        return
    if all(isinstance(error, Exception) for error in errors):
        send("went_on")
    else:
        after(1, "exit", _check_if_it_went_on)


def ends_process(uncaught: BaseException) -> bool:
    trace = uncaught.__traceback__
    # Native code, such as Qt's, prints the exceptions of its callbacks in the same way.
    was_caught = trace is not None and trace.tb_frame.f_back is not None
    return not (sys.flags.inspect or hasattr(sys, "ps1") or was_caught)


def on_uncaught(error: BaseException) -> None:
    if ends_process(error):
        _pids_that_raised.add(os.getpid())
        status = _STATUS_AFTER_SIGINT if type(error) is KeyboardInterrupt else 1
        _send_failure("raised", status, error)


def _send_failure(how: str, status: int, error: BaseException | None) -> None:
    facts: dict[str, object] = {"at": time.monotonic(), "status": status}
    if error is not None:
        with Guard():
            text, half = _format(error, how == "raised"), _LONGEST_TRACEBACK // 2
            left_out = max(len(text) - _LONGEST_TRACEBACK, 0)
            facts.update(head=text[:half], left_out=left_out, tail=text[half + left_out :])
            errors = _chain(error)
            frames = [entry.tb_frame for one in errors for entry in _entries_of(one)[::-1]]
            facts.update(file_faults.facts_of(errors, frames, text))
            facts.update(_dead_worker(error))
            facts.update(allocators.main_gpu())
    send(how, **facts)


def _last_line(error: BaseException) -> str:
    kind = type(error)
    file = getattr(getattr(kind.__str__, "__code__", None), "co_filename", None)
    is_users = stacks.is_users(file)
    message = BaseException.__str__(error) if is_users else str(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    return f"{module}{kind.__qualname__}{message and ': '}{message}\n"


def _plain_traceback(error: BaseException) -> str:
    text = ""
    for entry in _entries_of(error):
        code, line = entry.tb_frame.f_code, entry.tb_lineno or 0
        source = stacks.source_at(code.co_filename, line)
        text += f'  File "{code.co_filename}", line {line}, in {code.co_name}\n'
        text += source and f"    {source}\n"
    return (text and f"Traceback (most recent call last):\n{text}") + _last_line(error)


def plain_text(error: BaseException) -> str:
    return _DURING_HANDLING.join(_plain_traceback(one) for one in reversed(_chain(error)))


def _format(error: BaseException, is_uncaught: bool) -> str:
    if not is_uncaught or type(error) is KeyboardInterrupt:
        return plain_text(error)
    import traceback

    trace = next(iter(_entries_of(error)), None)
    return "".join(traceback.format_exception(type(error), error, trace))


def _chain(error: BaseException | None) -> list[BaseException]:
    errors: list[BaseException] = []
    while error is not None and len(errors) < 8:
        errors.append(error)
        error = error.__cause__ or error.__context__
    return errors


def _entries_of(error: BaseException) -> list[TracebackType]:
    """Outermost first."""
    entries, trace = [], error.__traceback__
    while trace is not None:
        entries.append(trace)
        trace = trace.tb_next
    return [entry for entry in entries if not stacks.is_warm_start(entry.tb_frame)]


def _dead_worker(error: BaseException) -> dict[str, object]:
    """PyTorch says how a loader worker died only of its own child, so not under forkserver."""
    for frame in (entry.tb_frame for one in _chain(error) for entry in _entries_of(one)[-1:]):
        if frame.f_code.co_name == "_try_get_data":
            for worker in stacks.variables_of(frame).get("failed_workers", ()):
                if worker.exitcode != _FORKSERVER_IS_GONE:
                    signal, status = max(-worker.exitcode, 0), max(worker.exitcode, 0)
                    return {"worker": worker.pid, "worker_signal": signal, "worker_status": status}
    return {}
