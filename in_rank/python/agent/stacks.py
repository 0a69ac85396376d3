"""Reads the frames of the job's main thread, and changes nothing in them.

It imports only built-in modules. Importing others evaluates text, after which Python forgets that
it is to die of a KeyboardInterrupt.
"""

from __future__ import annotations

import _imp
import gc
import os
import sys
import time

from . import TYPE_CHECKING, Guard, core

if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_MOST_FRAMES, _MOST_SOURCES_KEPT = 100, 1024
_HAS_FAST_LOCALS = 1
# In the frame objects of Python 3.11 and 3.12, and in the frames that they point to.
_FRAME_SIZE, _FRAME_POINTER_AT, _VARIABLES_AT = 120, 24, 72
_sources: dict[tuple[str, int], str] = {}


def is_users(file: object) -> bool:
    return type(file) is str and core.is_users(file.encode(errors="replace"))


def is_warm_start(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith("/rankrun/warm_start.py")


def is_agents(frame: FrameType) -> bool:
    """As in a loader worker that can be renewed."""
    return frame.f_code.co_filename.startswith("<rankrun ")


def frames_from(frame: FrameType | None, most: int = _MOST_FRAMES) -> list[FrameType]:
    """Innermost first. They keep the job's variables alive, so drop them within the turn."""
    frames: list[FrameType] = []
    while frame is not None and len(frames) < most and not is_warm_start(frame):
        frames.append(frame)
        # A forked loader worker still has the frames of its rank below its own.
        frame = None if frame.f_code.co_name == "_worker_loop" else frame.f_back
    return frames


def main_frames(most: int = _MOST_FRAMES) -> list[FrameType]:
    return frames_from(sys._current_frames().get(core.main_thread()), most)


def being_handled() -> BaseException | None:
    """By the main thread. Python tells that from 3.10 on, and in a tuple up to 3.11."""
    by_thread: dict[int, Any] = getattr(sys, "_current_exceptions", dict)()
    handled = by_thread.get(core.main_thread())
    return handled[1] if type(handled) is tuple else handled


def frames_of_all_threads() -> list[FrameType]:
    return [frame for top in sys._current_frames().values() for frame in frames_from(top)]


def _imports_library(top: FrameType) -> bool:
    """A job may do all of its training within the import of a module of its own."""
    for code in (frame.f_code for frame in frames_from(top)):
        if code.co_name == "_find_and_load":
            return True
        if code.co_name == "<module>" and is_users(code.co_filename):
            break
    return False


def is_any_thread_importing() -> bool:
    return _imp.lock_held() or any(map(_imports_library, sys._current_frames().values()))


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before 3.13, f_locals is a copy that the frame keeps, and that a tracer writes back."""
    code, size = frame.f_code, type(frame).__basicsize__
    if not code.co_flags & _HAS_FAST_LOCALS:
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals.items())
    cells = code.co_cellvars + code.co_freevars
    if sys.version_info < (3, 11):
        names, place = code.co_varnames + cells, (0, size - 8)
    else:
        names = tuple(dict.fromkeys(code.co_varnames + cells))
        place = _FRAME_POINTER_AT, _VARIABLES_AT
        if size != _FRAME_SIZE:  # as in a debug build
            return {}
    variables = {}
    for at, value in core.slots_at(frame, *place, len(names)).items():
        is_cell = names[at] in cells and type(value).__name__ == "cell"
        for content in gc.get_referents(value) if is_cell else [value]:  # none, if it is empty
            variables[names[at]] = content
    return variables


def source_at(file: str, line: int) -> str:
    """linecache would keep whole files."""
    if (file, line) not in _sources:
        if len(_sources) == _MOST_SOURCES_KEPT:
            _sources.clear()
        try:
            with open(file, "rb") as source:
                text = b"".join(source.readlines()[line - 1 : line])
        except OSError:
            text = b""
        _sources[file, line] = text[:200].decode(errors="replace").strip()
    return _sources[file, line]


def described(places: list[tuple[str, int, str]]) -> list[dict[str, object]]:
    stack: list[dict[str, object]] = []
    for file, line, function in places[:_MOST_FRAMES]:
        source = source_at(file, line) if not stack or is_users(file) else ""
        stack.append({"file": file, "line": line, "function": function, "source": source})
    return stack


def _awaited_lock(frame: FrameType) -> dict[str, object]:
    """Of PyTorch's builds of extensions, or of the package filelock."""
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    is_baton = file.endswith("/torch/utils/file_baton.py") and function == "wait"
    if not is_baton and not (file.endswith("/filelock/_api.py") and function == "acquire"):
        return {}
    lock = variables_of(frame)["self"]
    path = os.path.abspath(lock.lock_file_path if is_baton else lock._context.lock_file)
    with open("/proc/self/stat", "rb") as stat:
        started = int(stat.read().rpartition(b") ")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - started
    return {"lock": path, "is_lock_stale": is_baton and os.stat(path).st_mtime < time.time() - age}


def main_stack() -> list[dict[str, object]]:
    # The frames are dropped before any source is read, which may outlast the turn.
    places = [(one.f_code, one.f_lineno or 0) for one in main_frames() if not is_agents(one)]
    lock: dict[str, object] = {}
    with Guard():
        lock = next(filter(None, map(_awaited_lock, main_frames(3))), {})
    stack = described([(code.co_filename, line, code.co_name) for code, line in places])
    return [{**stack[0], **lock}, *stack[1:]] if lock else stack
