"""Saves a rank's last traceback where rankrun will find it.

rankrun puts this folder first on PYTHONPATH. The hook takes that back, runs the sitecustomize it
was hiding, and never touches stdout or stderr. It runs in every Python from 3.6 on, before the
job's first line, so it imports little and lets nothing go wrong.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType

_HERE = os.path.dirname(__file__)
_FIRST_SPARE_FD = 200


class _Recorder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.pid = os.getpid()
        self.saved = False
        self.next_hook = sys.excepthook

    def save(self, error: BaseException) -> None:
        if self.saved or os.getpid() != self.pid:
            return
        self.saved = True
        try:
            import time

            head = f"raised {self.pid} {time.clock_gettime(time.CLOCK_MONOTONIC)}\n"
            import traceback

            lines = traceback.format_exception(type(error), error, error.__traceback__)
            with open(self.path, "w", encoding="utf-8", errors="replace") as file:
                file.write(head + "".join(lines))
        except Exception:
            pass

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


def _record_crashes(path: str) -> None:
    import faulthandler
    import fcntl

    # Opening empties the file, which drops what an earlier Python of this rank had left.
    opened = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
    try:
        if not faulthandler.is_enabled():
            spare = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, _FIRST_SPARE_FD)
            faulthandler.enable(spare, all_threads=False)
            os.register_at_fork(after_in_child=faulthandler.disable)
    finally:
        os.close(opened)


def _install(path: str) -> None:
    import atexit

    recorder = _Recorder(path)
    sys.excepthook = recorder.excepthook
    atexit.register(recorder.at_exit)
    _record_crashes(path)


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


def _main() -> None:
    path = os.environ.pop("RANKRUN_TRACEBACK_FILE", None)
    _leave_search_path()
    try:
        _run_hidden_sitecustomize()
    finally:
        try:
            if path:
                _install(path)
        except Exception:
            pass


_main()
