"""Tells what the allocators of this process hold, and which lines allocate what stays."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sitecustomize import Agent

_TRACE_SECONDS, _MOST_TRACES = 0.5, 1 << 20  # the latter in bytes
_slow_heaps: set[int] = set()


def _free_in_heap() -> dict[str, int]:
    """glibc goes through every free block for this, so it is not asked again once that is slow."""
    import ctypes

    class Figures(ctypes.Structure):
        _fields_ = [("sizes", ctypes.c_size_t * 10)]

    ask = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if ask is None or os.getpid() in _slow_heaps:
        return {}
    ask.restype, began = Figures, time.thread_time()
    sizes = ask().sizes
    if time.thread_time() - began > 0.005:
        _slow_heaps.add(os.getpid())
    return {"heap_used": sizes[4] + sizes[7], "heap_free": sizes[8]}


def _on_gpus() -> dict[str, int]:
    """Only from the allocator's own counters, which takes no CUDA context."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return {}
    counters = sys.modules["torch"]._C
    gpus = [counters._cuda_memoryStats(gpu) for gpu in range(counters._cuda_getDeviceCount())]
    return {
        name: sum(gpu[f"{name}_bytes"]["all"]["current"] for gpu in gpus)
        for name in ("allocated", "reserved")
    }


def figures(agent: Agent) -> dict[str, int]:
    with open("/proc/self/statm", "rb") as file:
        _, resident, of_files = map(int, file.read().split()[:3])
    found = {"resident": (resident - of_files) * os.sysconf("SC_PAGESIZE")}
    for ask in (_free_in_heap, _on_gpus):
        try:
            found.update(ask())
        except Exception:
            pass
    return found


def trace(agent: Agent) -> None:
    import _tracemalloc

    # Before these, stopping a trace could crash a thread that was allocating without the GIL.
    is_safe = sys.version_info >= (3, 13, 2) or (3, 12, 9) <= sys.version_info < (3, 13)
    if not is_safe or _tracemalloc.is_tracing():
        return
    sizes: list[Counter[tuple[str, int]]] = []
    is_ours = [True]
    os.register_at_fork(after_in_child=lambda: _tracemalloc.stop() if is_ours else None)
    _tracemalloc.start(1)
    try:
        for _ in range(3):
            began = time.monotonic()
            while time.monotonic() - began < _TRACE_SECONDS:
                time.sleep(0.01)
                if _tracemalloc.get_tracemalloc_memory() > _MOST_TRACES:
                    return
            sizes.append(Counter())
            for _, size, frames, *_ in _tracemalloc._get_traces():
                sizes[-1][frames[0]] += size
    finally:
        _tracemalloc.stop()
        is_ours.clear()
    # A step's passing allocations are in one count or another, and a leak's add to each.
    steady = (sizes[1] - sizes[0]) & (sizes[2] - sizes[1])
    for (file, line), size in steady.most_common(1):
        shown = os.path.relpath(file) if file.startswith(os.getcwd() + "/") else file
        agent.send("traced", file=shown, line=line, per_second=int(size / _TRACE_SECONDS))
