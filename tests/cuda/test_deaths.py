"""Faults of GPUs, as the real PyTorch meets them. bench/diagnosis has many more."""

import re
import signal

import pytest
from gpus import CUDA_PYTHONS, cards, with_cuda
from harness import report, run, script, start

GROUP = """
    import ctypes, datetime, torch, torch.distributed as dist
    sim = ctypes.CDLL(None)
    torch.cuda.set_device(int(os.environ.get("GPU", RANK)))
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=600))
    ones = torch.ones(8, device="cuda", requires_grad=True)
    ones.sum().backward(); dist.all_reduce(ones.grad); torch.cuda.synchronize()
"""
UNSEEN = """
    if RANK == 1: sim.simgpu_stall(300); sim.simgpu_fault({})
    dist.all_reduce(ones.grad); idle()
"""


def told(source, *flags, expect=134, torch="2.10", **env):
    env |= with_cuda(*cards(3), torch=torch)
    job = run(
        "--report=report.json", "--nproc=2", *flags, script(GROUP + source), env=env, expect=expect
    )
    return job.err.rpartition("rankrun: rank")[2]


@pytest.mark.parametrize("torch", CUDA_PYTHONS)
def test_an_assert_that_only_the_watchdog_meets_shows_its_assertion(torch):
    line = rb"Loss.cu:1: f: block: [0,0,0], thread: [1,0,0] Assertion `t < n_classes` failed.\n"
    block = told(UNSEEN.format(f"710, b'{line.decode()}'"), torch=torch)
    assert block.startswith(" 1 ") and "`t < n_classes`" in block and "a label is out" in block


def test_a_hardware_error_names_the_gpu_as_nvidia_smi_does():
    block = told(UNSEEN.format("214, b''"), CUDA_VISIBLE_DEVICES="1,2")
    assert re.search(r"gpu +GPU 2 \(GPU-[-0-9a-f]+\) of \S+; Xid 48", block)
    assert report()["root_cause"]["class"] == "node"


def test_ranks_on_one_gpu_are_shown_there():
    block = told("", expect=1, GPU="0")
    assert "ranks 0-1 on GPU 0" in block and "set_device" in block


def test_running_out_after_a_named_leak_is_that_leak():
    source = """
    import time
    model, history = torch.empty(15000 * MIB, dtype=torch.uint8, device="cuda"), []
    while True:
        ones.sum().backward(); time.sleep(0.1)
        history.append(torch.empty(2 * MIB, dtype=torch.uint8, device="cuda"))
    """
    block = told(source, expect=1)
    assert "why      a leak" in block and "grows    history" in block


def test_an_exception_behind_a_blocked_destroy_is_the_cause():
    source = """
    try:
        if RANK == 1: dist.all_reduce(ones.grad); {}["target"]
        dist.broadcast(ones.grad, 0); torch.cuda.synchronize()
    finally:
        dist.destroy_process_group()
    """
    flags = "--report=report.json", "--nproc=2", "--hang-timeout=25", "--shutdown-timeout=3"
    unwatched = start("--nproc=2", script(GROUP + source), env=with_cuda(*cards(2)))
    unwatched.until(lambda: "stuck    in destroy_process_group" in unwatched.err)
    unwatched.signal(signal.SIGTERM)
    assert unwatched.code == 143 and "error    KeyError" in unwatched.err
    job = start(*flags, script(GROUP + source), env=with_cuda(*cards(2)))
    assert job.code == 124
    cause = report()["root_cause"]
    assert cause["rank"] == 1 and cause["message"].endswith("KeyError: 'target'")
