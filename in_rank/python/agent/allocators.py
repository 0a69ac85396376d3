"""Reports what the allocators of this process hold."""

from __future__ import annotations

import os
import sys
import time

from . import Guard, core

_slow_heaps: set[int] = set()


def _free_in_heap() -> dict[str, int]:
    """glibc goes through every free block for this, so it is not asked again once that is slow."""
    began = time.thread_time()
    heap = None if os.getpid() in _slow_heaps else core.heap()
    if time.thread_time() - began > 0.005:
        _slow_heaps.add(os.getpid())
    return {"heap_used": heap[0], "heap_free": heap[1]} if heap else {}


def _by_gpu(name: str) -> list[int]:
    """Only from the allocator's own counters, which takes no CUDA context."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return []
    counters = sys.modules["torch"]._C
    gpus = [counters._cuda_memoryStats(gpu) for gpu in range(counters._cuda_getDeviceCount())]
    return [gpu[f"{name}_bytes"]["all"]["current"] for gpu in gpus]


def _on_gpus() -> dict[str, int]:
    figures = {name: _by_gpu(name) for name in ("allocated", "reserved")}
    return {name: sum(by_gpu) for name, by_gpu in figures.items() if by_gpu}


def main_gpu() -> dict[str, object]:
    with Guard():
        reserved = _by_gpu("reserved")
        if any(reserved):
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
            return {"gpu": reserved.index(max(reserved)), "visible_gpus": visible}
    return {}


def pinned_ranges() -> list[range]:
    """CUDA maps pinned memory as shared pages of /dev/zero. is_pinned() would call into CUDA."""
    if not getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        return []
    lines = []
    with Guard(), open("/proc/self/maps", "rb") as file:
        lines = [line for line in file.read().splitlines() if line.endswith(b"/dev/zero (deleted)")]
    return [range(*(int(end, 16) for end in line.split()[0].split(b"-"))) for line in lines]


def figures() -> dict[str, int]:
    with open("/proc/self/statm", "rb") as file:
        _, resident, of_files, _, _, writable = map(int, file.read().split()[:6])
    page = os.sysconf("SC_PAGESIZE")
    found = {"resident": (resident - of_files) * page, "writable": writable * page}
    for ask in (_free_in_heap, _on_gpus):
        with Guard():
            found.update(ask())
    return found
