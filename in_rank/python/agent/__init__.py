"""rankrun's agent in a Python of the job. It sends facts, and decides nothing.

After the start, its Python runs only on the thread of agent_core/. This file may be compiled at
every start, so it is kept short, and imports the other modules when they are needed.
"""

import os
import sys

TYPE_CHECKING = False  # importing typing would take longer than all of the agent's start
if TYPE_CHECKING:
    from typing import Callable

    from . import core
else:
    core = type(sys)("rankrun.core")

FOLDER = os.path.dirname(__file__)
NOTES_IMPORTS = "RANKRUN_NOTE_IMPORTS" in os.environ
DEBUGS_FAILURES = "RANKRUN_POST_MORTEM" in os.environ
_DEBUGS = os.environ.get("RANKRUN_DEBUG", "") not in ("", "0")
_SIGURG = 23
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(32), *b'"\\')}
_first_pid, _connected_pid, _slot, run_folder = os.getpid(), 0, "", ""
# The pairs of module and name whose definition torch_taps waits for.
awaited = [("torch", "__name__")]

if _DEBUGS:
    import traceback


class Guard:
    """Keeps an exception from the job, and prints it if RANKRUN_DEBUG is set."""

    def __init__(self, catches: "type[BaseException]" = Exception) -> None:
        self.catches, self.caught = catches, ""

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, kind: "type[BaseException] | None", *_: object) -> bool:
        if kind is None or not issubclass(kind, self.catches):
            return False
        self.caught = kind.__name__
        if _DEBUGS:
            text = f"rankrun: the agent in pid {os.getpid()} caught this:\n{traceback.format_exc()}"
            try:
                os.write(2, text.encode(errors="replace"))
            except OSError:
                pass
        return True


def run(function: "Callable[..., object]", *arguments: object) -> None:
    with Guard():
        function(*arguments)


def to_json(value: object) -> str:
    """Importing json would take milliseconds. What JSON has no type for is sent as text."""
    if type(value) is dict:
        return "{" + ",".join(f'"{key}":{to_json(value[key])}' for key in value) + "}"
    if type(value) is list:
        return "[" + ",".join(map(to_json, value)) + "]"
    if type(value) in (bool, int, float):
        return repr(value).lower()
    return "null" if value is None else f'"{str(value).translate(_ESCAPES)}"'


def send(kind: str, **facts: object) -> None:
    """supervisor/observe/agents/agent_messages.h has the format."""
    if _connected_pid != os.getpid():
        _connect()
    facts.update({name: os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK")}, kind=kind)
    core.send(f"\x1e{to_json(facts)}\n".encode(errors="replace"))


def _connect() -> None:
    import faulthandler

    global _connected_pid
    _connected_pid = pid = os.getpid()
    fd = core.connect(os.fsencode(run_folder))
    family = {"pid": pid, "parent": os.getppid(), "forked": pid != _first_pid}
    send("hello", slot=_slot, fd=fd, inode=os.fstat(fd).st_ino, **family)
    # Only a process that does not answer, and is about to be ended, is sent this signal.
    faulthandler.register(_SIGURG, fd, all_threads=False)


def stand_in(real: object, tap: "Callable[..., object]", *settings: object) -> object:
    """Unlike a function, it is in no traceback and no profile."""
    from _functools import partial  # type: ignore[import-not-found]

    wrapper = partial(tap, real, *settings)
    names = "__module__", "__name__", "__qualname__", "__doc__"
    vars(wrapper).update({name: getattr(real, name, None) for name in names}, __wrapped__=real)
    return wrapper


def _answer(questions: bytes) -> float:
    with Guard():
        from . import turns

        return turns.answer(questions)
    return -1


def _on_defined() -> None:
    from . import torch_taps

    torch_taps.tap_defined()


def _on_uncaught(error: BaseException) -> None:
    from . import failures

    failures.on_uncaught(error)


def _on_exit_call(status: object, error: "BaseException | None") -> None:
    from . import failures

    failures.on_exit_call(status, error)


def load_core() -> bool:
    import _ctypes  # ctypes itself takes several times as long to import

    library = _ctypes.dlopen(f"{FOLDER}/core.so", os.RTLD_NOW)
    return bool(_ctypes.call_function(_ctypes.dlsym(library, "rankrun_fill_core"), ()))


def install(slot: str, folder: str) -> None:
    import atexit

    global _slot, run_folder
    _slot, run_folder = slot, folder
    if not load_core():
        return
    core.prepare_thread(run, _answer)
    _connect()
    core.catch_crashes()
    signature = getattr(sys.exit, "__text_signature__", None)
    doc = f"exit{signature}\n--\n\n" * bool(signature) + (sys.exit.__doc__ or "")
    sys.exit = core.tap_interpreter(awaited, _on_defined, _on_uncaught, _on_exit_call, sys, doc)
    for name in {"unshare", "setns"} & vars(os).keys():
        setattr(sys.modules["os"], name, stand_in(getattr(os, name), core.without_thread))
    atexit.register(core.at_exit)
    os.register_at_fork(
        before=core.before_fork,
        after_in_parent=core.after_fork_in_parent,
        after_in_child=core.after_fork_in_child,
    )
    if DEBUGS_FAILURES:
        from . import debugger

        core.debug_with(debugger.on_failure)
    if NOTES_IMPORTS:
        if os.environ["RANKRUN_NOTE_IMPORTS"] != "any":  # under exec, a child may be the rank
            del os.environ["RANKRUN_NOTE_IMPORTS"]
        with Guard():
            from . import imports

            core.note_imports(imports.asked_for, imports.note_settings)
    if "torch" in sys.modules:
        run(_on_defined)
    core.start_thread()
