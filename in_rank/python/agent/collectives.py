"""Reports each second how many collectives a rank has entered, and where its time has gone.

The agent glances at the main thread 16 times a second. While the counts stand still, a
tally carries the stack, so that the launcher has it even if the rank is then killed.
"""

from __future__ import annotations

import os
import sys
import time
from collections import Counter

from . import TYPE_CHECKING, Guard, send, stacks
from .glance import Glance, role_of
from .turns import after

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_PERIOD = 1 / 16
_STILL = 0.5
_MOST_GROUPS = 32
_TENSOR_ARGUMENTS = ("tensor", "input_tensor", "input")
_C10D = "torch.distributed.distributed_c10d"
_watched_pids: set[int] = set()


def _count_of(group: ProcessGroup) -> int | None:
    with Guard():  # a backend may not count
        return int(group._get_sequence_number_for_group())
    return None


def _counts() -> dict[str, int]:
    """By a key that is the same on all members of a group, and on no other rank."""
    world, counts = sys.modules[_C10D]._world, {}
    for group, name in list(world.pg_names.items())[:_MOST_GROUPS]:
        members, count = world.pg_group_ranks.get(group), _count_of(group)
        if members and count is not None:
            counts[f"{name}:{next(iter(members))}:{len(members)}"] = count
    return counts


def _seconds_queued() -> float:
    """For which the main thread was ready to run and had no core."""
    try:
        with open(f"/proc/self/task/{os.getpid()}/schedstat", "rb", buffering=0) as figures:
            return int(figures.read().split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0


def _call_in() -> dict[str, object]:
    """The function of torch.distributed that the job has called, if it is in one."""
    torch, frames = sys.modules["torch"], stacks.main_frames()
    roles = [role_of(one.f_code.co_filename) for one in frames]
    if roles[0] != "c10d":
        return {"call": "backward"} if roles[0] == "autograd" else {}
    frame = [one for one, role in zip(frames, roles) if role == "c10d"][-1]
    call, given = frame.f_code.co_name, stacks.variables_of(frame)
    facts: dict[str, object] = {"call": call, "is_explicit": True}
    if call in ("send", "recv"):
        facts["peer"] = given.get("src", given.get("dst"))
    elif "group" in given and not call.endswith("_group"):
        facts["number"] = _count_of(given["group"] or sys.modules[_C10D]._world.default_pg)
    tensor = next((given[name] for name in _TENSOR_ARGUMENTS if name in given), None)
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and call != "barrier":
        facts.update(elements=torch.Tensor.numel(tensor), dtype=str(tensor.dtype)[6:])  # type: ignore[union-attr]
    return facts


def _oldest_unfinished() -> dict[str, object]:
    """From gloo's flight recorder. NCCL's would call CUDA, which may be what hangs."""
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, "_dump_fr_trace", None)
    trace = sys.modules["pickle"].loads(dump(True, False, True)) if dump else {}
    for entry in trace.get("entries", ()):
        if not entry["retired"] and not entry["is_p2p"]:
            call = entry["profiling_name"].rpartition(":")[2]
            return {"call": call, "number": entry["collective_seq_id"]}
    return {}


class Watch:
    def __init__(self) -> None:
        self.glanced_at = self.counted_at = self.sent_at = time.monotonic()
        self.changed_at = self.arrived_at = self.may_dump_at = self.sent_at
        self.counts, self.queued = _counts(), _seconds_queued()
        self.last: Glance | None = None
        self.on_gpu = self.has_sent_stack = self.works = False
        self.dumped: tuple[float, dict[str, object]] = 0.0, {}
        self.spent: Counter[str] = Counter()
        self.lines: Counter[tuple[str, int]] = Counter()
        self.gap = 0.0

    def sample(self) -> None:
        now = time.monotonic()
        # At a random moment of the next period, or it could keep meeting the same part of a step.
        after((1 + os.urandom(1)[0] / 256) * _PERIOD - now % _PERIOD, "sample", self.sample)
        if not stacks.main_frames(1):  # as in a native exit handler
            return
        if now - self.counted_at > _STILL / 2:
            self._count(now)
        self._glance(now)
        is_still = self.counted_at - self.changed_at > _STILL
        if now - self.sent_at >= 1 or (is_still and not self.has_sent_stack):
            self._send_tally(now, is_still)

    def _count(self, now: float) -> None:
        counts, self.counted_at = _counts(), now
        if counts != self.counts:
            self.gap = max(self.gap, now - self.changed_at)
            self.counts, self.has_sent_stack = counts, False
            self.changed_at = self.arrived_at = now

    def _glance(self, now: float) -> None:
        glance, last = Glance(self.on_gpu), self.last
        # A thread that waits never holds the GIL, so after a late glance it is a new wait.
        if not last or glance.place != last.place or now - self.glanced_at > 2:
            if last and last.waits:
                self.gap = max(self.gap, self.glanced_at - self.arrived_at)
            self.arrived_at = now
            self.works |= glance.is_in_torch and not glance.waits
        self.last, self.glanced_at = glance, now
        if glance.waits or glance.loads:
            self.spent["waited" if glance.waits else "loading"] += 1
        else:
            self.lines[glance.own_line] += 1

    def _call(self, now: float) -> dict[str, object]:
        facts = _call_in()
        if "is_explicit" in facts or self.on_gpu:
            return facts
        if self.dumped[0] != self.arrived_at and now >= self.may_dump_at:
            began = time.thread_time()
            self.dumped = self.arrived_at, _oldest_unfinished()
            self.may_dump_at = now + (time.thread_time() - began) * 1000  # a dump holds the GIL
        return {**facts, **self.dumped[1]} if self.dumped[0] == self.arrived_at else facts

    def _send_tally(self, now: float, is_still: bool) -> None:
        queued = _seconds_queued()
        seconds = {
            "lasted": now - self.sent_at,
            "waited": self.spent["waited"] * _PERIOD,
            "loading": self.spent["loading"] * _PERIOD,
            "queued": queued - self.queued,
            "still": now - self.changed_at,
            "stayed": now - self.arrived_at,
            "gap": self.gap,
        }
        facts: dict[str, object] = {name: int(value * 1000) for name, value in seconds.items()}
        facts["counts"] = [{"group": key, "entered": count} for key, count in self.counts.items()]
        facts["lines"] = [
            {"file": file, "line": line, "time": int(count * _PERIOD * 1000)}
            for (file, line), count in self.lines.items()
        ]
        waits = self.last is not None and self.last.waits
        facts.update(waits=waits, works=self.works, on_gpu=self.on_gpu)
        self.sent_at, self.queued, self.gap, self.works = now, queued, 0.0, False
        self.has_sent_stack = is_still
        self.spent.clear()
        self.lines.clear()
        self.on_gpu = getattr(sys.modules.get("torch.cuda"), "_initialized", False) is True
        if is_still:
            with Guard():
                facts["stack"] = stacks.main_stack()
                facts.update(self._call(now) if waits else {})
        send("tally", **facts)


def watch() -> None:
    if os.getpid() not in _watched_pids:  # it is asked at each init_process_group
        _watched_pids.add(os.getpid())
        Watch().sample()
