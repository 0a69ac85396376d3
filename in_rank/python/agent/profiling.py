"""For `rankrun profile`: samples the main thread's stack for as long as the launcher keeps asking.

supervisor/observe/agents/profiler.cc reads the messages.
"""

from __future__ import annotations

import os
import time

from . import core, main_thread, send, stacks
from .turns import after_about

_PERIOD, _PERIOD_OF_WORKERS = 1 / 100, 1 / 40
_BETWEEN_MESSAGES = 0.25  # a loader worker may be gone soon
_MOST_FRAMES = 256
_GIL_WAS_HELD = 50e-6  # a free one is had in under a microsecond
_samplers: dict[int, Sampler] = {}  # by pid


def _source_at(file: str, line: int) -> str:
    return stacks.source_at(file, line) if stacks.is_users(file) else ""


class Sampler:
    def __init__(self, is_worker: bool) -> None:
        self.is_worker = is_worker  # which must not touch its rank's CUDA
        self.sampled_at = self.sent_at = self.ends_at = time.monotonic()
        self.ran, self.queued = main_thread.seconds_run(), main_thread.seconds_queued()
        self.places: dict[tuple[str, int, str], int] = {}
        self.samples: list[dict[str, object]] = []

    def sample(self) -> None:
        now = time.monotonic()
        if now < self.ends_at:
            after_about(_PERIOD_OF_WORKERS if self.is_worker else _PERIOD, "profile", self.sample)
        else:
            del _samplers[os.getpid()]
        self._glance(now)
        if now - self.sent_at >= _BETWEEN_MESSAGES:
            self._send(now)

    def _glance(self, now: float) -> None:
        places = [
            (frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
            for frame in stacks.main_frames(_MOST_FRAMES)
            if not stacks.is_agents(frame)
        ]
        ran, queued = main_thread.seconds_run(), main_thread.seconds_queued()
        if places:
            seconds = {
                "time": now - self.sampled_at,
                "ran": ran - self.ran,
                "queued": queued - self.queued,
            }
            self.samples.append(
                {
                    "stack": [self.places.setdefault(one, len(self.places)) for one in places],
                    "is_held_up": not self.is_worker and main_thread.is_held_up(places[0][0]),
                    "had_gil": core.gil_wait() > _GIL_WAS_HELD,
                    **{name: int(value * 1e6) for name, value in seconds.items()},
                }
            )
        self.sampled_at, self.ran, self.queued = now, ran, queued

    def _send(self, now: float) -> None:
        frames = [
            {"file": file, "line": line, "function": function, "source": _source_at(file, line)}
            for file, line, function in self.places
        ]
        on_gpu = not self.is_worker and main_thread.is_on_gpu()
        steps, stepped_at = core.steps()
        pace = {"steps": steps, "stepped_at": int(stepped_at * 1000)}
        send("profile", stack=frames, samples=self.samples, on_gpu=on_gpu, **pace)
        self.sent_at, self.places, self.samples = now, {}, []


def go_on_for(milliseconds: int, is_worker: int) -> None:
    if os.getpid() not in _samplers:
        _samplers[os.getpid()] = Sampler(bool(is_worker))
        after_about(_PERIOD, "profile", _samplers[os.getpid()].sample)
    _samplers[os.getpid()].ends_at = time.monotonic() + milliseconds / 1000
