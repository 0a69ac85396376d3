"""Starts rankrun's agent in a Python of the job. It tells facts, and decides nothing.

rankrun puts this folder first on PYTHONPATH. The agent takes that back, runs the sitecustomize it
was hiding, and never touches stdout or stderr. After the start, its Python runs only on the thread
of agent_core/. This file may be compiled at every start, so it is kept short, and loads the rest
from agent/ when that is needed.
"""

import builtins
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# Copies from the start, since the job's tests may replace open(), os.getpid() and the like.
_SNAPSHOTS = {one.__name__: type(sys.implementation)(**vars(one)) for one in (os, time)}
_BUILTINS = {
    **vars(builtins),
    "__import__": lambda name, *rest, real=__import__: _SNAPSHOTS.get(name) or real(name, *rest),
}
_real_os = os
globals().update(_SNAPSHOTS, __builtins__=_BUILTINS)

_HERE = os.path.dirname(__file__)
_SIGURG = 23
_ANSWERED_BY = {
    "census": "census",
    "renew": "loader_renewal",
    "stack": "stacks",
    "watch": "collectives",
}
core: "Any" = type(sys)("rankrun.core")


class Agent:
    def __init__(self, setting: str) -> None:
        _, self.slot, self.folder = setting.split(":", 2)
        self.core, self.first_pid, self.pid, self.fd = core, os.getpid(), 0, -1
        self.parts: dict[str, Any] = {}
        self.awaited = [("torch", "__name__")]
        self.timers: dict[tuple[int, str], tuple[float, Callable[[], object]]] = {}

    def connect(self) -> None:
        import faulthandler

        self.pid, self.fd = os.getpid(), core.connect(os.fsencode(self.folder))
        family = {
            "pid": self.pid,
            "parent": os.getppid(),
            "forked": int(self.pid != self.first_pid),
        }
        self.send("hello", slot=self.slot, fd=self.fd, inode=os.fstat(self.fd).st_ino, **family)
        # Only a process that does not answer, and is about to be ended, is sent this signal.
        faulthandler.register(_SIGURG, self.fd, all_threads=False)

    def send(self, kind: str, **facts: object) -> None:
        """supervisor/agents/agent_messages.h has the format."""
        if self.pid != os.getpid():
            self.connect()
        facts.update((name, os.environ.get(name, "")) for name in ("RANK", "LOCAL_RANK"))
        words = [f"{key}={facts[key]}".translate({1: 32, 2: 32, 3: 32}) for key in facts]
        core.send(b"\1%s\2" % "\3".join([kind, *words]).encode(errors="replace"))

    def part(self, name: str) -> "Any":
        if name not in self.parts:
            module = type(sys)(f"rankrun.{name}")
            vars(module)["__builtins__"] = _BUILTINS
            with open(f"{_HERE}/agent/{name}.py", "rb") as file:
                exec(compile(file.read(), f"<rankrun {name}>", "exec"), module.__dict__)
            self.parts[name] = module
        return self.parts[name]

    def call(self, part: str, function: str, *arguments: object) -> "Any":
        try:
            return getattr(self.part(part), function)(self, *arguments)
        except Exception:
            return None

    def after(self, seconds: float, name: str, function: "Callable[[], object]") -> None:
        self.timers[os.getpid(), name] = time.monotonic() + seconds, function

    def answer(self, questions: bytes) -> float:
        """Each question is a line of words. Returns the seconds until a timer is due, or -1."""
        # Without the GIL, another thread's frames could change while they are read.
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            return -1.0
        latest = {topic: rest for topic, *rest in map(str.split, questions.decode().splitlines())}
        for topic, words in latest.items():
            self.call(_ANSWERED_BY[topic], topic, *words)
        for (pid, name), (due, function) in list(self.timers.items()):
            if pid != os.getpid() or due <= time.monotonic():
                del self.timers[pid, name]
                try:
                    function() if pid == os.getpid() else None
                except Exception:
                    pass
        left = [max(due - time.monotonic(), 0) for due, _ in self.timers.values()]
        return min(left, default=-1.0)

    def stand_in(self, real: "Any", tap: "Any", *settings: object) -> "Any":
        """Unlike a function, it is in no traceback and no profile."""
        from _functools import partial  # type: ignore[import-not-found]

        stand_in = partial(tap, real, *settings)
        names = "__module__", "__name__", "__qualname__", "__doc__"
        vars(stand_in).update({name: getattr(real, name, None) for name in names}, __wrapped__=real)
        return stand_in

    def install(self) -> None:
        import _ctypes  # ctypes itself takes several times as long to import
        import atexit

        library = _ctypes.dlopen(f"{_HERE}/agent/core.so", os.RTLD_NOW)
        if not _ctypes.call_function(_ctypes.dlsym(library, "rankrun_fill_core"), ()):
            return
        core.prepare(self)
        self.connect()
        core.catch_crashes()
        signature = getattr(sys.exit, "__text_signature__", None)
        doc = f"exit{signature}\n--\n\n" * bool(signature) + (sys.exit.__doc__ or "")
        sys.exit = core.listen(self.awaited, sys, doc)
        for name in {"unshare", "setns"} & vars(os).keys():
            setattr(_real_os, name, self.stand_in(getattr(os, name), core.without_thread))
        atexit.register(core.at_exit)
        os.register_at_fork(
            before=core.before_fork,
            after_in_parent=core.after_fork_in_parent,
            after_in_child=core.after_fork_in_child,
        )
        if os.environ.pop("RANKRUN_NOTE_IMPORTS", ""):
            self.call("imports", "begin")
        if "torch" in sys.modules:
            self.call("torch_hooks", "on_defined")
        core.start_thread()


def start(hides_another: bool) -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    sys.path_importer_cache.pop(_HERE, None)
    if "RANKRUN_JOURNAL" in os.environ:  # its library puts the folder back for each new program
        rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(":") if entry != _HERE]
        if rest:
            os.environ["PYTHONPATH"] = ":".join(rest)
    setting = os.environ.get("RANKRUN_AGENT", "")
    this = sys.modules.pop(__name__, None)
    try:
        if hides_another:
            __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        if this:
            sys.modules.setdefault(__name__, this)
        try:
            if setting.startswith(_HERE + ":"):
                Agent(setting).install()
        except Exception:
            pass


if __name__ == "sitecustomize":  # warm_start.py loads it later, under another name
    start(hides_another=True)
