"""Answers the launcher's questions, and runs what is due."""

from __future__ import annotations

import os
import sys
import time

from . import TYPE_CHECKING, run, send, stacks

if TYPE_CHECKING:
    from typing import Callable

_timers: dict[str, tuple[float, Callable[[], object]]] = {}
os.register_at_fork(after_in_child=_timers.clear)
_pids_with_census: set[int] = set()


def after(seconds: float, name: str, function: Callable[[], object]) -> None:
    _timers[name] = time.monotonic() + seconds, function


def _begin_census(number: int) -> None:
    """The first imports from Python's library, so the held main thread must own no lock of that."""
    is_first = os.getpid() not in _pids_with_census
    if not (is_first and stacks.is_any_thread_importing()):
        from . import census

        _pids_with_census.add(os.getpid())
        after(0.02 if is_first else 0, "census", lambda: census.take(number))  # two shorter turns


def _answer(topic: str, *words: str) -> None:
    if topic == "stack":
        send("stack", stack=stacks.main_stack())
    elif topic == "census":
        _begin_census(*map(int, words))
    elif topic == "watch":
        from . import collectives

        collectives.watch()
    elif topic == "renew":
        from . import loader_renewal

        loader_renewal.renew(*map(int, words))


def answer(questions: bytes) -> float:
    """Each question is a line of words. Returns the seconds until a timer is due, or -1."""
    # Without the GIL, another thread's frames could change while they are read.
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return -1
    latest = {topic: rest for topic, *rest in map(str.split, questions.decode().splitlines())}
    for topic, words in latest.items():
        run(_answer, topic, *words)
    for name, (due, function) in list(_timers.items()):
        if due <= time.monotonic():
            del _timers[name]
            run(function)
    return min((max(due - time.monotonic(), 0) for due, _ in _timers.values()), default=-1)
