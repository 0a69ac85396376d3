"""Reports each second how many collectives a rank has entered, and where its time has gone.

The agent glances at the main thread 16 times a second. While the counts stand still, a
tally carries the stack, so that the launcher has it even if the rank is then killed.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections import Counter

from . import TYPE_CHECKING, Guard, core, flight_recorder, send, stacks
from .torch_taps import tell_of_exception, uses_cuda
from .turns import after

if TYPE_CHECKING:
    from typing import Any

_PERIOD = 1 / 16
_STILL = 0.5
_MOST_GROUPS, _MOST_MEMBERS_TOLD = 32, 16
_torch = sys.modules["torch"]
_C10D, _LOADER, _AUTOGRAD, _DDP = (
    f"{_torch.__path__[0]}/{path}"
    for path in (
        "distributed/distributed_c10d.py",
        "utils/data/dataloader.py",
        "autograd/",
        "nn/parallel/distributed.py",
    )
)
_watches: dict[int, Watch] = {}  # by pid


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def _counts_of(group: Any) -> list[dict[str, Any]]:
    """For each of its backends, by a key that is the same on all members and on no other rank."""
    name, members, counts = _world().pg_names[group], _world().pg_group_ranks.get(group), []
    with Guard():  # a backend may not count
        for backend in dict.fromkeys(map(group._get_backend, group._device_types)):
            size, options = backend.size(), getattr(backend, "options", None)
            counts.append(
                {
                    "group": f"{backend.name()}:{name}:{next(iter(members or [0]))}:{size}",
                    "size": size,
                    "ranks": list(members) if members and size <= _MOST_MEMBERS_TOLD else [],
                    "place": backend.rank(),
                    "entered": backend._get_sequence_number_for_group(),
                    "timeout": int(options._timeout.total_seconds() * 1000) if options else 0,
                }
            )
    return counts


def _counts() -> list[dict[str, Any]]:
    groups = list(getattr(_world(), "pg_names", ()))[:_MOST_GROUPS]
    return [count for group in groups for count in _counts_of(group)]


def _read_of_main_thread(name: str) -> bytes:
    try:
        with open(f"/proc/self/task/{os.getpid()}/{name}", "rb", buffering=0) as figures:
            return figures.read(256)
    except OSError:
        return b""


def _seconds_queued() -> float:
    """For which the main thread was ready to run and had no core."""
    return int((_read_of_main_thread("schedstat") or b"0 0").split()[1]) / 1e9


def _is_asleep() -> bool:
    state = _read_of_main_thread("stat").rpartition(b") ")[2][:1]
    return state == b"S" and not core.holds_main_thread()


def _call_in() -> dict[str, object]:
    """The function of torch.distributed that the main thread is in, for what is not recorded."""
    frames = stacks.main_frames()
    if frames[0].f_code.co_filename != _C10D:
        return {}
    frame = [one for one in frames if one.f_code.co_filename == _C10D][-1]
    call, given = frame.f_code.co_name, stacks.variables_of(frame)
    group = given.get("group") or _world().default_pg
    if call == "destroy_process_group" or group not in _world().pg_names:
        return {}
    count = _counts_of(group)[0]
    facts = {"call": call, "group": count["group"]}
    if call in ("send", "recv"):
        peer = _world().pg_group_ranks[group].get(given.get("src", given.get("dst")))
        facts["peer"] = given.get("group_src", given.get("group_dst")) if peer is None else peer
    elif "group" in given and not call.endswith("_group"):
        facts["number"] = count["entered"]
    return facts


class Watch:
    def __init__(self) -> None:
        self.counted_at = self.sent_at = self.changed_at = self.ran_at = time.monotonic()
        self.counts, self.queued, self.holds = _counts(), _seconds_queued(), 0
        self.recorded = flight_recorder.follow()
        self.has_sent_stack = False
        self.spent: Counter[str] = Counter()
        self.lines: Counter[tuple[str, int]] = Counter()
        self.gap = 0.0
        # Now, before the job can keep the GIL.
        dumps = flight_recorder.dump_files(self.counts[0]["place"]) if self.counts else []
        self._send_tally(self.sent_at, False, dumps=dumps)

    def sample(self) -> None:
        now = time.monotonic()
        # At a random moment of the next period, or it could keep meeting the same part of a step.
        after((1 + os.urandom(1)[0] / 256) * _PERIOD - now % _PERIOD, "sample", self.sample)
        if not stacks.main_frames(1):  # as in a native exit handler
            return
        self._glance(now)
        if now - self.counted_at > _STILL / 2:
            self._count(now)
        is_still = self.counted_at - self.changed_at > _STILL
        if now - self.sent_at >= 1 or (is_still and not self.has_sent_stack):
            self._send_tally(now, is_still)

    def send_last(self) -> None:
        self.ran_at = time.monotonic()
        self._count(self.ran_at)
        self._send_tally(self.ran_at, False, is_last=True)

    def _count(self, now: float) -> None:
        counts, self.counted_at = _counts(), now
        if counts and counts != self.counts:  # the last ones outlast their groups
            self.gap = max(self.gap, now - self.changed_at)
            self.counts, self.has_sent_stack, self.changed_at = counts, False, now

    def _glance(self, now: float) -> None:
        # Python lets a turn hold the main thread only between two of its instructions.
        if self.holds != core.count_holds():
            self.holds, self.ran_at = core.count_holds(), now
        places = [(one.f_code.co_filename, one.f_lineno or 0) for one in stacks.main_frames()]
        on_gpu = uses_cuda()
        # While its GPU has work, nothing that the host does holds the job up.
        waits = flight_recorder.is_held_up(on_gpu)
        if not on_gpu:
            waits = (waits or places[0][0].startswith((_C10D, _AUTOGRAD, _DDP))) and _is_asleep()
        if waits or any(file == _LOADER for file, _ in places):
            self.spent["waited" if waits else "loading"] += 1
        else:
            self.lines[next((one for one in places if stacks.is_users(one[0])), places[0])] += 1

    def _send_tally(self, now: float, is_still: bool, **facts: object) -> None:
        queued = _seconds_queued()
        seconds = {
            "lasted": now - self.sent_at,
            "waited": self.spent["waited"] * _PERIOD,
            "loading": self.spent["loading"] * _PERIOD,
            "queued": queued - self.queued,
            "still": now - self.changed_at,
            "blocked": now - self.ran_at,
            "gap": self.gap,
        }
        facts.update({name: int(value * 1000) for name, value in seconds.items()})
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
                facts.update(_call_in() if now - self.ran_at > _STILL / 2 else {})
        send("tally", **facts)


def watch() -> None:
    if os.getpid() not in _watches:
        _watches[os.getpid()] = Watch()
        _watches[os.getpid()].sample()
        atexit.register(core.tap, int, send_last_counts, None)


def send_last_counts(*_: object) -> None:
    """They tell a rank that never came to a collective from one that has finished it."""
    if os.getpid() in _watches:
        _watches[os.getpid()].send_last()
