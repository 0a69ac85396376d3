"""Saves a rank's last traceback where rankrun will find it, and its stack when rankrun asks.

rankrun puts this folder first on PYTHONPATH. The hook takes that back, runs the sitecustomize it
was hiding, and never touches stdout or stderr. It runs in every Python from 3.6 on, before the
job's first line, so it imports little and lets nothing go wrong.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import NoReturn

_HERE = os.path.dirname(__file__)
_FIRST_SPARE_FD = 200
_SIGURG = 23  # importing signal would import enum


class _Recorder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.pid = os.getpid()
        self.saved = False
        self.next_hook = sys.excepthook

    def write(self, how: str, status: int, error: "BaseException | None") -> None:
        if os.getpid() != self.pid:
            return
        try:
            import time

            text = f"{how} {self.pid} {time.clock_gettime(time.CLOCK_MONOTONIC)} {status}\n"
            if error is not None:
                import traceback

                text += "".join(traceback.format_exception(type(error), error, error.__traceback__))
            with open(self.path, "w", encoding="utf-8", errors="replace") as file:
                file.write(text)
        except Exception:
            pass

    def save(self, error: BaseException) -> None:
        if not self.saved:
            self.saved = True
            self.write("raised", 1, error)

    def wrap_exit(self) -> None:
        """Covers `except Exception: log(); sys.exit(1)`, which no excepthook sees."""
        real_exit = sys.exit

        def exit(status: "str | int | None" = None) -> "NoReturn":
            if status and not self.saved:
                code = status & 0xFF if isinstance(status, int) else 1
                self.write("exiting", code, sys.exc_info()[1])
            real_exit(status)

        exit.__module__, exit.__qualname__, exit.__doc__ = "sys", "exit", real_exit.__doc__
        sys.exit = exit

    def excepthook(
        self, kind: "type[BaseException]", error: BaseException, trace: "TracebackType | None"
    ) -> None:
        # Libraries also call the hook just to print an exception that they have caught.
        if getattr(sys, "last_value", None) is error:
            self.save(error)
        self.next_hook(kind, error, trace)

    def at_exit(self) -> None:
        """Covers a script that replaced sys.excepthook without chaining."""
        error = getattr(sys, "last_value", None)
        trace = getattr(error, "__traceback__", None)
        # pytest and consoles set last_value too, but for exceptions that a caller caught.
        if error is not None and trace is not None and trace.tb_frame.f_back is None:
            self.save(error)


def _open_spare(path: str, flags: int) -> int:
    """Out of the way of programs that close low descriptors and count on their numbers."""
    import fcntl

    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | flags, 0o600)
    try:
        spare = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _FIRST_SPARE_FD)
    except OSError:
        return fd
    os.close(fd)
    return spare


def _record_crashes(path: str) -> None:
    import faulthandler

    if not faulthandler.is_enabled():
        faulthandler.enable(_open_spare(path, 0), all_threads=False)
        os.register_at_fork(after_in_child=faulthandler.disable)


def _offer_stack(path: str) -> None:
    """rankrun sends SIGURG to the main thread. Other threads' frames could change while read."""
    import faulthandler

    fd = _open_spare(path, os.O_TRUNC)
    faulthandler.register(_SIGURG, fd, all_threads=False)
    os.write(fd, f"{os.getpid()} {fd}\n".encode())
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(_SIGURG))


def _install(path: str) -> None:
    import atexit

    recorder = _Recorder(path)
    sys.excepthook = recorder.excepthook
    recorder.wrap_exit()
    atexit.register(recorder.at_exit)
    _record_crashes(path)
    _offer_stack(path + ".stack")


def _leave_search_path() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    rest = [entry for entry in os.environ.get("PYTHONPATH", "").split(":") if entry != _HERE]
    if rest:
        os.environ["PYTHONPATH"] = ":".join(rest)
    else:
        os.environ.pop("PYTHONPATH", None)


def _run_hidden_sitecustomize() -> None:
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


def start(hides_another: bool) -> None:
    path = os.environ.pop("RANKRUN_TRACEBACK_FILE", None)
    _leave_search_path()
    try:
        if hides_another:
            _run_hidden_sitecustomize()
    finally:
        try:
            if path:
                _install(path)
        except Exception:
            pass


if __name__ == "sitecustomize":  # warm_start.py loads it later, under another name
    start(hides_another=True)
