"""Reports each second a rank's steps, where its time has gone, and its counts of collectives.

The agent glances at the main thread up to 16 times a second. While the counts stand still, a
tally carries the stack, so that the launcher has it even if the rank is then killed.
"""

from __future__ import annotations

import atexit
import os
import time
from collections import Counter

from . import TYPE_CHECKING, Guard, collectives, core, flight_recorder, main_thread, send, stacks
from .torch_taps import tell_of_exception, uses_cuda
from .turns import after_about

if TYPE_CHECKING:
    from typing import Any

_PERIOD = 1 / 16
# A glance costs a busy main thread half a millisecond. One with no peers to be compared with, and
# next to no wait for data, gets only every eighth.
_CALM_STRIDE, _CALM_SHARE = 8, 0.08
_STILL = 0.5
_LONGEST_GLANCE = 2.0  # beyond that, the whole process has probably been stopped
_watches: dict[int, Watch] = {}  # by pid


class Watch:
    def __init__(self) -> None:
        now = time.monotonic()
        self.counted_at = self.sent_at = self.changed_at = self.ran_at = self.glanced_at = now
        self.queued, self.holds = main_thread.seconds_queued(), 0
        self.inherited_steps = core.steps()[0]
        self.follows_peers = self.has_sent_stack = False
        self.counts: list[dict[str, Any]] = []
        self.recorded: set[str] = set()
        self.spent: Counter[str] = Counter()
        self.lines: Counter[tuple[str, int]] = Counter()
        self.gap, self.stride, self.loading_lately = 0.0, 1, 2 * _CALM_SHARE

    def follow_peers(self) -> None:
        self.counted_at = self.changed_at = now = time.monotonic()
        self.follows_peers = True
        self.counts, self.recorded = collectives.counts(), flight_recorder.follow()
        # Now, before the job can keep the GIL.
        dumps = flight_recorder.dump_files(self.counts[0]["place"]) if self.counts else []
        self._send_tally(now, False, dumps=dumps)
        self.stride = 1
        after_about(_PERIOD, "sample", self.sample)

    def sample(self) -> None:
        now = time.monotonic()
        stride, is_calm = self.stride, not self.follows_peers and self.loading_lately < _CALM_SHARE
        self.stride = _CALM_STRIDE if is_calm else 1
        after_about(_PERIOD * self.stride, "sample", self.sample)
        if not self._glance(now, stride):  # as in a native exit handler
            return
        if self.follows_peers and now - self.counted_at > _STILL / 2:
            self._count(now)
        is_still = self.follows_peers and self.counted_at - self.changed_at > _STILL
        if now - self.sent_at >= 1 or (is_still and not self.has_sent_stack):
            self._send_tally(now, is_still)

    def send_last(self) -> None:
        self.ran_at = time.monotonic()
        self._count(self.ran_at)
        self._send_tally(self.ran_at, False, is_last=True)

    def _count(self, now: float) -> None:
        counts, self.counted_at = collectives.counts(), now
        if counts and counts != self.counts:  # the last ones outlast their groups
            self.gap = max(self.gap, now - self.changed_at)
            self.counts, self.has_sent_stack, self.changed_at = counts, False, now

    def _glance(self, now: float, stride: int) -> bool:
        frames = stacks.main_frames()
        if not frames:
            return False
        # Python lets a turn hold the main thread only between two of its instructions.
        if self.holds != core.count_holds():
            self.holds, self.ran_at = core.count_holds(), now
        # A call that keeps the GIL puts a glance off, which then stands for those that it missed.
        since, self.glanced_at = max(self.glanced_at, now - _LONGEST_GLANCE), now
        periods = stride * max(int(now // (stride * _PERIOD) - since // (stride * _PERIOD)), 1)
        files = [frame.f_code.co_filename for frame in frames]
        is_loading = not main_thread.LOADERS.isdisjoint(files)
        # Only a GPU's work hides a wait for data. gloo may still be finishing the last collective.
        if (uses_cuda() or not is_loading) and main_thread.is_held_up(files[0]):
            self.spent["waited"] += stride
        elif is_loading:
            self.spent["loading"] += periods
        elif self.follows_peers:
            at = next((at for at, file in enumerate(files) if stacks.is_users(file)), 0)
            self.lines[files[at], frames[at].f_lineno or 0] += periods
        return True

    def _send_tally(self, now: float, is_still: bool, **facts: object) -> None:
        queued, (steps, stepped_at) = main_thread.seconds_queued(), core.steps()
        seconds = {
            "lasted": now - self.sent_at,
            "waited": self.spent["waited"] * _PERIOD,
            "loading": self.spent["loading"] * _PERIOD,
            "queued": queued - self.queued,
            "still": now - self.changed_at,
            "blocked": now - self.ran_at,
            "gap": self.gap,
            "step_age": now - stepped_at,
        }
        self.loading_lately += (seconds["loading"] - self.loading_lately) / 5
        facts.update({name: int(value * 1000) for name, value in seconds.items()})
        facts.update(steps=steps - self.inherited_steps, on_gpu=main_thread.is_on_gpu())
        facts["counts"] = [
            {**one, "is_recorded": one["group"].partition(":")[0] in self.recorded}
            for one in self.counts
        ]
        facts["lines"] = [
            {"file": file, "line": line, "time": int(count * _PERIOD * 1000)}
            for (file, line), count in self.lines.items()
        ]
        self.sent_at, self.queued, self.gap, self.has_sent_stack = now, queued, 0.0, is_still
        self.spent.clear()
        self.lines.clear()
        if is_still:
            with Guard():
                facts["stack"] = stack = stacks.main_stack()
                if any(frame["function"] == "destroy_process_group" for frame in stack):
                    tell_of_exception()
                facts.update(collectives.call_in() if now - self.ran_at > _STILL / 2 else {})
        send("tally", **facts)


def watch(follows_peers: bool) -> None:
    if os.getpid() not in _watches:
        _watches[os.getpid()] = Watch()
        _watches[os.getpid()].sample()
        atexit.register(core.tap, int, send_last, None)
    if follows_peers and not _watches[os.getpid()].follows_peers:
        _watches[os.getpid()].follow_peers()


def send_last(*_: object) -> None:
    """Its counts tell a rank that never came to a collective from one that has finished it."""
    if os.getpid() in _watches:
        _watches[os.getpid()].send_last()
