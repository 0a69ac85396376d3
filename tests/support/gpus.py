"""Gives a job the simulated GPUs of tests/simgpu, whose README lists the facts."""

import os
from pathlib import Path

from harness import BUILD, ROOT, WORK
from sandbox import MS_BIND, mount, mount_tmpfs

SIMGPU = BUILD / "tests/simgpu"
CUDA_PYTHONS = {"2.10": ROOT / ".deps/cuda/bin/python", "2.1": ROOT / ".deps/old-cuda/bin/python"}


def simulated_gpus(*facts, node="", nvml="."):
    """The environment for a node with this driver. Another call changes the node's facts."""
    folder = WORK / f"gpus{node}"
    folder.mkdir(exist_ok=True)
    folder.chmod(0o777)
    (WORK / "facts").write_text("".join(f"{fact}\n" for fact in facts))
    (WORK / "facts").replace(folder / "facts")
    return {"SIMGPU": folder, "LD_LIBRARY_PATH": f"{SIMGPU / nvml}:{SIMGPU}"}


def with_cuda(*facts, torch="2.10", node=""):
    """As simulated_gpus(), and the job's own CUDA runtime and NCCL run on them."""
    if not os.path.exists("/dev/nvidia-uvm"):
        gpu_device_files(4)
    python = {"PYTHON_EXEC": CUDA_PYTHONS[torch]} if torch else {}
    return {**simulated_gpus(*facts, node=node), **python, "LD_PRELOAD": SIMGPU / "libcuda.so.1"}


def cards(count, mib=16384):
    return [f"gpu {mib} {minor}" for minor in range(count)]


def gpu_device_files(count=2):
    """Replaces /dev with one that has /dev/nvidiaN, as plain files."""
    names = "null", "zero", "random", "urandom"
    kept = {name: os.open(f"/dev/{name}", os.O_PATH) for name in names}
    mount_tmpfs("/dev")
    mount_tmpfs("/dev/shm")
    for name in [*kept, *(f"nvidia{suffix}" for suffix in [*range(count), "ctl", "-uvm"])]:
        Path("/dev", name).touch()
        Path("/dev", name).chmod(0o666)
        if name in kept:
            mount(f"/proc/self/fd/{kept[name]}", f"/dev/{name}", flags=MS_BIND)
    Path("/dev/fd").symlink_to("/proc/self/fd")
