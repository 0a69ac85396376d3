"""Tells from another thread where a process's main thread is, and what it does there."""

from __future__ import annotations

import functools
import gc
import os
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from sitecustomize import Agent

_MOST_FRAMES = 100
_PYTHONS_OWN = os.path.dirname(os.__file__) + "/", "<frozen"
_WAITING_NAMES = {"wait", "is_completed", "item", "cpu", "to", "cuda", "tolist", "synchronize"}
_WAITS = re.compile(r"[^#]*\.wait\(")
_WAITS_FOR_GPU = re.compile(r"[^#]*\.(item|cpu|to|cuda|tolist|synchronize)\(")
_POLLS = re.compile(r"\s*while [^#]*\bis_completed\b")
_ROLES = (
    ("/torch/distributed/distributed_c10d.py", "c10d"),
    ("/torch/autograd/", "autograd"),
    ("/torch/nn/parallel/distributed.py", "ddp"),
    ("/torch/cuda/", "cuda"),
    ("/torch/utils/data/dataloader.py", "loader"),
    ("/rankrun/python/", "rankrun"),
    ("/torch/", "torch"),
    ("-packages/", "library"),
)


@functools.lru_cache(maxsize=4096)
def role_of(file: str) -> str:
    role = next((role for part, role in _ROLES if part in file), "user")
    return "library" if role == "user" and file.startswith(_PYTHONS_OWN) else role


@functools.lru_cache(maxsize=1024)
def _lines_up_to(file: str, line: int) -> list[str]:
    """The last few, with that one first. linecache would keep whole files."""
    try:
        with open(file, errors="replace") as source:
            return [text[:200] for text in source.readlines()[max(line - 6, 0) : line]][::-1]
    except OSError:
        return []


@functools.lru_cache(maxsize=4096)
def _wait_at(file: str, line: int) -> tuple[str, int]:
    """How this line may wait, and the line that stands for that wait."""
    lines, indent = _lines_up_to(file, line), sys.maxsize
    for above, text in enumerate(lines):
        if text.strip() and len(text) - len(text.lstrip()) < indent:
            indent = len(text) - len(text.lstrip())
            if _POLLS.match(text):
                return "polls", line - above
    text = lines[0] if lines else ""
    return "waits" if _WAITS.match(text) else "gpu" if _WAITS_FOR_GPU.match(text) else "", line


def frames_of(thread: int) -> list[FrameType]:
    """Innermost first. They keep the job's variables alive, so drop them at once."""
    collects = gc.isenabled()
    gc.disable()  # a collection inside _current_frames deadlocks Python 3.11
    try:
        frame = sys._current_frames().get(thread)
    finally:
        if collects:
            gc.enable()
    frames: list[FrameType] = []
    while frame is not None and len(frames) < _MOST_FRAMES:
        if frame.f_code.co_filename.endswith("/rankrun/warm_start.py"):
            break
        frames.append(frame)
        # Being asked for its stack must not count as having moved.
        if frame.f_code.co_name == "on_signal" and role_of(frame.f_code.co_filename) == "rankrun":
            frames.clear()
        # A forked loader worker still has the frames of its rank below its own.
        frame = None if frame.f_code.co_name == "_worker_loop" else frame.f_back
    return frames


def _is_asleep() -> bool:
    stat = os.open(f"/proc/self/task/{os.getpid()}/stat", os.O_RDONLY)
    try:
        return os.read(stat, 128).rpartition(b") ")[2][:1] == b"S"
    finally:
        os.close(stat)


class Glance:
    """Where the main thread is at one moment."""

    def __init__(self, thread: int, on_gpu: bool) -> None:
        frames = frames_of(thread)
        roles = [role_of(frame.f_code.co_filename) for frame in frames]
        code, line, role = frames[0].f_code, frames[0].f_lineno or 0, roles[0]
        own = frames[roles.index("user") if "user" in roles else 0]
        self.own_line = own.f_code.co_filename, own.f_lineno or 0
        del frames, own
        how = ""
        if role in ("c10d", "autograd", "ddp"):
            how = "waits"
        elif role == "cuda" or not _WAITING_NAMES.isdisjoint(code.co_names):
            how, line = _wait_at(code.co_filename, line)
            how = how or ("gpu" if code.co_name == "synchronize" else "")
        if how == "polls" and role == "user":
            self.own_line = code.co_filename, line
        self.place = code.co_filename, line, self.own_line
        self.loads = "loader" in roles
        self.is_in_torch = "torch" in roles
        # On a GPU a thread spins while it waits. Without one, a thread that runs is computing.
        self.waits = not self.loads and (
            how == "polls" or (how != "" if on_gpu else how == "waits" and _is_asleep())
        )


def table(rows: list[tuple[object, ...]]) -> str:
    cells = [[re.sub(r"[\t\n]", " ", str(cell)) for cell in row] for row in rows]
    return "\n".join(map("\t".join, cells))


def stack_text(thread: int) -> str:
    places = [(one.f_code, one.f_lineno or 0) for one in frames_of(thread)]
    rows: list[tuple[object, ...]] = []
    for code, line in places:
        shows_source = not rows or role_of(code.co_filename) == "user"
        source = _lines_up_to(code.co_filename, line)[:1] if shows_source else []
        rows.append((code.co_filename, line, code.co_name, "".join(source).strip()))
    return table([row for row in rows if role_of(str(row[0])) != "rankrun"])


def stack(agent: Agent) -> None:
    agent.send("stack", stack=stack_text(agent.part("questions").main_thread()))
