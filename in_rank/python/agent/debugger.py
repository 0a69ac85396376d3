"""For --pdb: a post-mortem on the job's own thread, if the launcher says that this rank is first.

supervisor/debugging.h has the launcher's part.
"""

from __future__ import annotations

import _thread
import os
import sys

from . import TYPE_CHECKING, Guard, core, failures, send

if TYPE_CHECKING:
    from typing import Callable

_STREAMS = "stdin", "stdout", "stderr"
_answered = _thread.allocate_lock()
_may_open, _asked_pid = False, 0


def note_answer(word: str) -> None:
    global _may_open
    _may_open = word == "open"
    _answered.release()


def _ask(error: BaseException) -> bool:
    _answered.acquire(blocking=False)
    core.start_thread()
    send("may_debug", error=failures.plain_text(error)[-4096:])
    # One that is not first is stopped in this wait, which therefore counts only while it runs.
    return any(_answered.acquire(timeout=0.1) for _ in range(30)) and _may_open


def _interact(error: BaseException) -> None:
    import fcntl
    import pdb
    import signal
    import traceback

    streams, fds = [getattr(sys, name) for name in _STREAMS], {1: os.dup(1), 2: os.dup(2)}
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        # Its output may go to a file or a pipe, but its input is the launcher's.
        if os.isatty(0) and fcntl.fcntl(0, fcntl.F_GETFL) & os.O_RDWR:
            for fd in fds:
                os.dup2(0, fd)
        for fd, name in enumerate(_STREAMS):
            mode = "w" if fd else "r"
            setattr(sys, name, open(fd, mode, 1, errors="backslashreplace", closefd=False))  # noqa: SIM115
        traceback.print_exception(type(error), error, error.__traceback__)
        pdb.post_mortem(error.__traceback__)
    finally:
        for fd, saved in fds.items():
            os.dup2(saved, fd)
            os.close(saved)
        vars(sys).update(zip(_STREAMS, streams))
        signal.signal(signal.SIGINT, signal.SIG_DFL if handler is None else handler)


def on_failure(error: BaseException | None, is_uncaught: bool) -> None:
    global _asked_pid
    if not isinstance(error, Exception) or error.__traceback__ is None:
        return
    if _asked_pid == os.getpid() or _thread.get_ident() != core.main_thread():
        return
    if is_uncaught and not failures.ends_process(error):
        return
    _asked_pid = os.getpid()
    if _ask(error):
        with Guard(BaseException):
            _interact(error)
        send("debugged")


def before_leaving_group(real: Callable[..., object], *given: object, **named: object) -> object:
    """As in a `finally`, after which its peers would fail, or it would wait for them."""
    with Guard():
        on_failure(sys.exc_info()[1], False)
    return real(*given, **named)
