"""Answers the launcher's questions, each a line of words, on a thread that Python does not list.

A process that trains or loads batches keeps one, because a signal breaks some of PyTorch's system
calls. In any other a thread would change how it forks, so SIGURG starts one for the time being.
"""

from __future__ import annotations

import _thread
import os
import select
import sys
import time
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sitecustomize import Agent

_ANSWERED_BY = {
    "census": "census",
    "renew": "loader_renewal",
    "stack": "main_thread",
    "watch": "collectives",
}


class _Listener:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.is_running = _thread.allocate_lock()
        self.is_answering = _thread.allocate_lock()
        self.stays = False
        self.watch: Any = None


_listeners: dict[int, _Listener] = {}


def _listener() -> _Listener:
    """A forked child has neither its parent's thread nor its locks."""
    return _listeners.setdefault(os.getpid(), _Listener())


def main_thread() -> int:
    return int(sys.modules["threading"].main_thread().ident)


def keep_watch(watch: Any) -> None:
    """From now on, watch.look() is called whenever the time watch.due has come."""
    _listener().watch = watch


def _has_question(agent: Agent, listener: _Listener, waits: bool) -> bool:
    poll = select.poll()
    poll.register(agent.fd, select.POLLIN)
    watch = listener.watch if waits else None
    while watch and not poll.poll(max(watch.due - time.monotonic(), 0) * 1000):
        with listener.is_answering, suppress(Exception):
            watch.look()
    ready = poll.poll(None if waits else 0)
    return [event for _, event in ready] == [select.POLLIN] and (
        os.fstat(agent.fd).st_ino == agent.inode
    )


def _listen(agent: Agent, listener: _Listener) -> None:
    try:
        import _signal  # type: ignore[import-not-found]

        # The job's signals must go on interrupting its own threads.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        while _has_question(agent, listener, listener.stays):
            lines = os.read(agent.fd, 65536).decode().splitlines()
            latest = {topic: words for topic, *words in map(str.split, lines)}
            for topic, words in latest.items():
                with listener.is_answering:
                    agent.call(_ANSWERED_BY[topic], topic, *words)
    except Exception:
        pass
    finally:
        listener.is_running.release()


def _start(agent: Agent, listener: _Listener) -> None:
    if listener.is_running.acquire(False):
        _thread.start_new_thread(_listen, (agent, listener))


def answer_waiting(agent: Agent) -> None:
    if agent.fd >= 0 and _has_question(agent, _listener(), False):
        _start(agent, _listener())


def keep_listening(agent: Agent) -> None:
    _listener().stays = True
    _start(agent, _listener())
    agent.send("listening")


def stop(agent: Agent) -> None:
    """Python ends its threads where they stand, and inside PyTorch that aborts the process."""
    _listener().is_answering.acquire(timeout=1)
