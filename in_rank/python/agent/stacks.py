"""Reads the frames of the job's main thread, and changes nothing in them.

It imports only built-in modules. Importing others evaluates text, after which Python forgets that
it is to die of a KeyboardInterrupt.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from sitecustomize import Agent

_MOST_FRAMES, _MOST_SOURCES_KEPT = 100, 1024
_HAS_FAST_LOCALS = 1
# In the frame objects of Python 3.11 and 3.12, and in the frames that they point to.
_FRAME_SIZE, _FRAME_POINTER_AT, _VARIABLES_AT = 120, 24, 72
_sources: dict[tuple[str, int], list[str]] = {}


def is_users(agent: Agent, file: object) -> bool:
    return type(file) is str and bool(agent.core.is_users(file.encode(errors="replace")))


def is_warm_start(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith("/rankrun/warm_start.py")


def frames_from(frame: FrameType | None, most: int = _MOST_FRAMES) -> list[FrameType]:
    """Innermost first. They keep the job's variables alive, so drop them within the turn."""
    frames: list[FrameType] = []
    while frame is not None and len(frames) < most and not is_warm_start(frame):
        frames.append(frame)
        # A forked loader worker still has the frames of its rank below its own.
        frame = None if frame.f_code.co_name == "_worker_loop" else frame.f_back
    return frames


def main_frames(agent: Agent, most: int = _MOST_FRAMES) -> list[FrameType]:
    return frames_from(sys._current_frames().get(agent.core.main_thread()), most)


def variables_of(agent: Agent, frame: FrameType) -> dict[str, Any]:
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
    for at, value in agent.core.slots_at(frame, *place, len(names)).items():
        is_cell = names[at] in cells and type(value).__name__ == "cell"
        try:
            variables[names[at]] = value.cell_contents if is_cell else value
        except ValueError:
            pass
    return variables


def lines_up_to(file: str, line: int) -> list[str]:
    """The last few, with that one first. linecache would keep whole files."""
    if (file, line) not in _sources:
        if len(_sources) == _MOST_SOURCES_KEPT:
            _sources.clear()
        try:
            with open(file, "rb") as source:
                lines = source.readlines()[max(line - 6, 0) : line]
        except OSError:
            lines = []
        _sources[file, line] = [text[:200].decode(errors="replace") for text in lines[::-1]]
    return _sources[file, line]


def table(rows: list[tuple[object, ...]]) -> str:
    cells = [[str(cell).translate({9: 32, 10: 32}) for cell in row] for row in rows]
    return "\n".join(map("\t".join, cells))


def stack_text(agent: Agent) -> str:
    places = [(one.f_code, one.f_lineno or 0) for one in main_frames(agent)]
    rows: list[tuple[object, ...]] = []
    for code, line in places:
        if not code.co_filename.startswith("<rankrun "):  # as in a worker that can be renewed
            shows_source = not rows or is_users(agent, code.co_filename)
            source = lines_up_to(code.co_filename, line)[:1] if shows_source else []
            rows.append((code.co_filename, line, code.co_name, "".join(source).strip()))
    return table(rows)


def stack(agent: Agent) -> None:
    agent.send("stack", stack=stack_text(agent))
