"""What --unattended does about the faults of GPUs."""

import re

import pytest
from gpus import CUDA_PYTHONS, cards, with_cuda
from harness import lines_of, report, run, script, start, status

FLAGS = "--unattended", "--report=report.json", "--nproc=2"
TRAINS = """
    import ctypes, torch, torch.distributed as dist
    sim = ctypes.CDLL(None)
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl")
    ones = torch.ones(8, device="cuda", requires_grad=True)
    def step(): ones.sum().backward(); dist.all_reduce(ones.grad); torch.cuda.synchronize()
    step()
"""


@pytest.mark.parametrize("torch", CUDA_PYTHONS)
def test_ranks_move_warm_from_each_gpu_that_breaks_until_none_is_spare(torch):
    job = script(
        TRAINS
        + """
    if RANK == 1: mark("warm", "warm_start" in open("/proc/self/cmdline").read())
    while True: step(); time.sleep(0.05)
    """
    )
    facts = cards(4)
    job = start(*FLAGS, job, env=with_cuda(*facts, torch=torch))
    for attempt, gpu in enumerate((1, 3, 2), 1):
        job.until(lambda n=attempt: len(lines_of("warm")) == n)
        job.until(lambda: status()["restarts_warm"], "the imports")
        with_cuda(*(facts := [*facts, f"broken {gpu} 214 48"]))
    assert job.code != 0 and lines_of("warm") == ["False", "True", "True"]
    assert re.findall(r"restart  \d.*with GPU (.) of \S+ in place of GPU (.)", job.err) == [
        ("3", "1"),
        ("2", "3"),
    ]
    assert re.search(r"its GPU 2 \(GPU-\S+\) has had a hardware error, Xid 48", job.err)


def test_an_assert_that_comes_twice_is_traced_to_its_line():
    job = script(
        TRAINS
        + """
    if RANK == 1: sim.simgpu_stall(300); sim.simgpu_fault(710, b"")
    faulty = ones * 2
    step()
    """
    )
    line = job.read_text().splitlines().index("faulty = ones * 2") + 1
    ended = start(*FLAGS, job, env=with_cuda(*cards(2)))
    assert ended.code != 0 and report()["attempts"] == 3
    assert f"py:{line} has launched that kernel" in ended.err


def test_a_hang_that_needs_timing_gets_it():
    job = script(
        TRAINS
        + """
    if RANK == 1 and ATTEMPT < 2: sim.simgpu_stall(999_000)
    dist.all_reduce(ones.grad); torch.cuda.synchronize()
    """
    )
    assert (
        "with TORCH_NCCL_ENABLE_TIMING=1"
        in run(*FLAGS, "--hang-timeout=8", job, env=with_cuda(*cards(2))).err
    )
    assert [attempt["cause"]["rank"] for attempt in report()["history"][:2]] == [None, 1]


def test_running_out_beside_a_stranger_waits_until_it_has_gone():
    env = with_cuda(*cards(2, 4096), "process 1 1 3000 compute 0")
    job = start(*FLAGS, script(TRAINS + "    torch.empty(1 << 29, device='cuda'); step()"), env=env)
    job.until(lambda: "once others have freed the GPU" in job.err, "the wait")
    with_cuda(*cards(2, 4096))
    assert job.code == 0 and report()["attempts"] == 2
