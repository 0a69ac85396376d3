"""As bugs.py, for what a job on GPUs dies of. A kernel's fault is planted in the simulator."""

import ctypes
import os
import resource
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from bugs import bug, kept

simulator = ctypes.CDLL(None)


def _assert_in_kernel(place: str, condition: str) -> None:
    line = "{}: block: [{},0,0], thread: [{},0,0] Assertion `{}` failed.\n"
    text = "".join(line.format(place, at // 32, at % 32, condition) for at in range(256))
    simulator.simgpu_fault(710, text.encode())


# Faults of kernels and of GPUs


@bug
def token_too_large(_: Any) -> None:
    _assert_in_kernel("Indexing.cu:1553: indexSelectLargeIndex", "srcIndex < srcSelectDimSize")


@bug
def label_too_large(_: Any) -> None:
    _assert_in_kernel("Loss.cu:245: nll_loss_forward_reduce", "t >= 0 && t < n_classes")


@bug
def own_kernel_asserts(_: Any) -> None:
    _assert_in_kernel("fused.cu:12: rotate", "width % 8 == 0")


@bug
def stray_pointer(_: Any) -> None:
    simulator.simgpu_fault(700, b"")


@bug
def odd_pointer(_: Any) -> None:
    simulator.simgpu_fault(716, b"")


@bug
def bad_memory(_: Any) -> None:
    simulator.simgpu_fault(214, b"")


@bug
def bad_link(_: Any) -> None:
    simulator.simgpu_fault(220, b"")


@bug
def off_the_bus(_: Any) -> None:
    Path(os.environ["SIMGPU"], "fallen").write_text(
        f"broken {torch.cuda.current_device()} 719 79\n"
    )


def _seen_by_watchdog(fault: Any) -> None:
    fault(None)
    dist.all_reduce(torch.empty(8, device="cuda"), async_op=True)
    time.sleep(600)


@bug
def token_too_large_unseen(_: Any) -> None:
    simulator.simgpu_stall(300)
    _seen_by_watchdog(token_too_large)


@bug
def bad_memory_unseen(_: Any) -> None:
    simulator.simgpu_stall(300)
    _seen_by_watchdog(bad_memory)


@bug
def stray_pointer_before_matmul(subject: Any) -> None:
    left, product = torch.ones(8, 8, device="cuda"), torch.empty(8, 8, device="cuda")
    stray_pointer(subject)
    time.sleep(0.05)
    torch.mm(left, left, out=product)


# Mistakes with GPUs


@bug
def keeps_activations(_: Any) -> None:
    kept.append(torch.empty(2**31, dtype=torch.uint8, device="cuda"))


@bug
def first_gpu_for_all(_: Any) -> None:
    torch.cuda.set_device(0)


@bug
def gpu_by_global_rank(_: Any) -> None:
    torch.cuda.set_device(dist.get_rank())


@bug
def gpu_in_worker(_: Any) -> None:
    torch.ones(1, device="cuda")


@bug
def stays_on_the_cpu(_: Any) -> None:
    torch.ones(2) + torch.ones(2, device="cuda")


@bug
def spare_head(network: Any) -> None:
    network.spare = torch.nn.Linear(4, 4).cuda()


# The system, and native code


@bug
def leaves_files_open(_: Any) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))
    kept.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(300))


@bug
def frees_twice(_: Any) -> None:
    simulator.malloc.restype = ctypes.c_void_p
    block = ctypes.c_void_p(simulator.malloc(24))
    simulator.free(block)
    simulator.free(block)


@bug
def loads_half_a_save(_: Any) -> None:
    torch.save(torch.ones(4096), "half.pt")
    os.truncate("half.pt", 9000)
    torch.load("half.pt")
