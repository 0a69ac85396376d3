"""Turns PyTorch's flight recorder on, and starts in_rank/flight_recorder/, which reads it."""

from __future__ import annotations

import _ctypes
import atexit
import os
import sys

from . import FOLDER, Guard, send, stacks

_library = _ctypes.dlopen(f"{FOLDER}/flight_recorder.so", os.RTLD_NOW)
_follow, _is_held_up, _sees_gpu, _stop = (
    _ctypes.dlsym(_library, f"rankrun_{name}")
    for name in ("follow", "is_held_up", "sees_gpu", "stop_following")
)
_SIZES = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_torch = sys.modules["torch"]
atexit.register(_ctypes.call_function, _stop, ())


def _setting(*names: str) -> str | None:
    return next((os.environ[name] for name in names if name in os.environ), None)


def _is_off(*names: str) -> bool:
    return (_setting(*names) or "").lower() in ("0", "n", "no", "f", "false")


def turn_on() -> None:
    """At the size that it has by default from 2.12. PyTorch reads that when it makes a group."""
    bindings = vars(_torch._C._distributed_c10d)
    if _setting(*_SIZES) is None and bindings.keys() & {"_dump_fr_trace", "_dump_nccl_trace_json"}:
        os.putenv(_SIZES["_dump_fr_trace" not in bindings], "2000")


def follow() -> set[str]:
    """Returns the backends whose calls it will tell."""
    # Without its cache PyTorch frees events that entries point to. With blocking waits, it has no
    # watchdog to retire them.
    blocks = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    may_read = not _is_off("TORCH_NCCL_CUDA_EVENT_CACHE") and (
        not _setting(*blocks) or _is_off(*blocks)
    )
    found = _ctypes.call_function(_follow, (os.fsencode(f"{FOLDER}/core.so"), may_read))
    return {
        name for bit, name in ((1, "nccl"), (2, "gloo")) if found & bit and not _is_off(*_SIZES)
    }


def is_held_up(on_gpu: bool) -> bool:
    return bool(_ctypes.call_function(_is_held_up, (on_gpu,)))


def sees_gpu() -> bool:
    return bool(_ctypes.call_function(_sees_gpu, ()))


def dump_files(rank: int) -> list[dict[str, str]]:
    """Where PyTorch's releases dump the recorder after a timeout, if they then abort."""
    if _setting("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING") in ("0", "2"):
        return []
    chosen = _setting("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
    cache = _setting("XDG_CACHE_HOME") or f"{_setting('HOME')}/.cache"
    usual = (
        f"{cache}/torch/comm_lib_trace_rank_",
        f"{cache}/torch/nccl_trace_rank_",
        "/tmp/nccl_trace_rank_",
    )
    return [{"path": os.path.abspath(f"{one}{rank}")} for one in ([chosen] if chosen else usual)]


def send_origins(*records: str) -> None:
    """Where the job made the NCCL calls that have these numbers in the recorder."""
    # To name frames PyTorch would import its compiler, which takes seconds, unless it finds this.
    names, absent = vars(_torch), object()
    names.setdefault("_inductor", absent)
    trace = b""
    with Guard():
        trace = _torch._C._distributed_c10d._dump_nccl_trace(True, True, True)
    if names["_inductor"] is absent:
        del names["_inductor"]
    for entry in sys.modules["pickle"].loads(trace).get("entries", ()):
        if str(entry["record_id"]) in records:
            places = [(one["filename"], one["line"], one["name"]) for one in entry["frames"]]
            send("origin", record=entry["record_id"], stack=stacks.described(places))
