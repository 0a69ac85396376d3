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
# Each gets a turn of its own, since the job waits while it is compiled.
_uncompiled = ["walk", "weights", "places", "census"]


def after(seconds: float, name: str, function: Callable[[], object]) -> None:
    _timers[name] = time.monotonic() + seconds, function


def after_about(period: float, name: str, function: Callable[[], object]) -> None:
    """At a random moment of the next period, or it could keep meeting the same part of a step."""
    after((1 + os.urandom(1)[0] / 256) * period - time.monotonic() % period, name, function)


def _take_census(number: int) -> None:
    if not _uncompiled:
        from . import census

        after(0, "census", lambda: census.take(number))  # in place of one that was put off
    # They import from Python's library, so the held main thread must own no lock of that.
    elif not stacks.is_any_thread_importing():
        __import__("", globals(), None, (_uncompiled.pop(0),), 1)
        after(0.01, "census", lambda: _take_census(number))


def _answer(topic: str, *words: str) -> None:
    if topic == "stack":
        send("stack", stack=stacks.main_stack())
    elif topic == "census":
        _take_census(*map(int, words))
    elif topic == "watch":
        from . import tallies

        tallies.watch(follows_peers=True)
    elif topic == "profile" and "torch" in sys.modules:
        from . import profiling

        profiling.go_on_for(*map(int, words))
    elif topic == "debug":
        from . import debugger

        debugger.note_answer(*words)
    elif topic == "origins":
        from . import flight_recorder

        flight_recorder.send_origins(*words)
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
