"""Reports whether a rank's main thread waits, loads or computes, and at which line."""

from __future__ import annotations

import functools
import os
import re
import sys

from . import core, stacks

_WAITING_NAMES = {"wait", "is_completed", "item", "cpu", "to", "cuda", "tolist", "synchronize"}
_WAITS = re.compile(r"[^#]*\.wait\(")
_WAITS_FOR_GPU = re.compile(r"[^#]*\.(item|cpu|to|cuda|tolist|synchronize)\(")
_POLLS = re.compile(r"\s*while [^#]*\bis_completed\b")
_TORCH = sys.modules["torch"].__path__[0]
_ROLES_IN_TORCH = (
    ("/distributed/distributed_c10d.py", "c10d"),
    ("/autograd/", "autograd"),
    ("/nn/parallel/distributed.py", "ddp"),
    ("/cuda/", "cuda"),
    ("/utils/data/dataloader.py", "loader"),
    ("/", "torch"),
)


@functools.lru_cache(maxsize=4096)
def role_of(file: str) -> str:
    other = "user" if stacks.is_users(file) else "library"
    return next((role for path, role in _ROLES_IN_TORCH if file.startswith(_TORCH + path)), other)


@functools.lru_cache(maxsize=4096)
def _wait_at(file: str, line: int) -> tuple[str, int]:
    """How this line may wait, and the line that stands for that wait."""
    lines, indent = stacks.lines_up_to(file, line), sys.maxsize
    for above, text in enumerate(lines):
        if text.strip() and len(text) - len(text.lstrip()) < indent:
            indent = len(text) - len(text.lstrip())
            if _POLLS.match(text):
                return "polls", line - above
    text = lines[0] if lines else ""
    return "waits" if _WAITS.match(text) else "gpu" if _WAITS_FOR_GPU.match(text) else "", line


def _is_asleep() -> bool:
    stat = os.open(f"/proc/self/task/{os.getpid()}/stat", os.O_RDONLY)
    try:
        state = os.read(stat, 128).rpartition(b") ")[2][:1]
    finally:
        os.close(stat)
    return state == b"S" and not core.holds_main_thread()


class Glance:
    """Where the main thread is at one moment."""

    def __init__(self, on_gpu: bool) -> None:
        frames = stacks.main_frames()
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
