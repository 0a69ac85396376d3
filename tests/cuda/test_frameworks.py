"""rankrun's features on each framework, over NCCL."""

import json
import signal
from pathlib import Path

import pytest
from gpus import CUDA_PYTHONS, cards, with_cuda
from harness import (
    EXAMPLES,
    JOBS,
    WORK,
    Process,
    leftovers,
    lines_of,
    report,
    run,
    script,
    start,
    survivors,
    touch,
)
from network import make_nodes, meeting_flags

JOB = JOBS / "gpu_training.py"
EACH = pytest.mark.parametrize(
    ("framework", "torch"),
    [
        *((name, "2.10") for name in ("ddp", "fsdp2", "trainer", "lightning")),
        *((name, "2.1") for name in ("ddp", "fsdp")),
    ],
)


def train(framework, torch, steps, fault, *flags, mib=16384):
    line = ["--nproc=2", "--report=report.json", *flags, JOB, framework, steps, fault]
    return start(*line, env=with_cuda(*cards(2, mib), torch=torch))


def are_warm(ranks):
    return all("warm_start.py" in Path(f"/proc/{one['pid']}/cmdline").read_text() for one in ranks)


def cause():
    assert not survivors() and not leftovers()
    root = report()["root_cause"]
    return root["kind"], {line["label"]: line["text"] for line in root["details"]}


@EACH
@pytest.mark.parametrize(
    ("fault", "budget", "kind"),
    [("gpu-leak", "--max-vram=2G", "vram_budget"), ("ram-leak", "--max-rss=2G", "rss_budget")],
)
def test_a_leak_is_stopped_at_its_budget_and_named(framework, torch, fault, budget, kind):
    assert train(framework, torch, 5000, fault, budget).code == 137
    found, lines = cause()
    assert found == kind and "predictions, a list" in lines["grows"]
    assert ("PyTorch has allocated" in lines["grows"]) == (fault == "gpu-leak")


@EACH
def test_without_a_budget_the_allocators_error_is_put_down_to_the_leak(framework, torch):
    # Python 3.13 crashes if it collects a progress bar as it exits (CPython's issue 132413).
    codes = (1, 139) if framework == "lightning" else (1,)
    assert train(framework, torch, 5000, "gpu-leak", mib=3072).code in codes
    _, lines = cause()
    assert lines["why"].startswith("a leak") and "predictions, a list" in lines["grows"]


@EACH
def test_leaking_workers_are_renewed_behind_the_thread_that_pins(framework, torch):
    job = train(framework, torch, 400, "worker-leak", "--max-rss=2G", "--renew-loaders-at=80%")
    assert job.code == 0 and "dataset.cache, a dict" in job.err
    assert report()["loader_renewals"] >= 2 and not survivors() and not leftovers()
    renewed = lines_of("steps.1")
    (WORK / "out").rename("renewed")
    assert train(framework, torch, 400, "").code == 0
    assert lines_of("steps.1") == renewed * 2


@EACH
def test_a_gpu_leak_is_recycled_to_its_end(framework, torch):
    flags = ["--max-vram=2G", "--recycle-at=90%", "--checkpoint-dir=out"]
    assert train(framework, torch, 500, "gpu-leak", *flags).code == 0
    recycles = report()["recycles"]
    assert recycles >= 1 and report()["restarts"] == 0 and not survivors() and not leftovers()
    assert 500 <= len(lines_of("steps.0")) < 500 + 25 * recycles


@EACH
def test_a_crash_is_followed_by_a_warm_restart(framework, torch):
    flags = ["--preload=auto", "--max-restarts=9", "--checkpoint-dir=out", "--hang-timeout=5min"]
    job = train(framework, torch, 10**5, "crash", *flags, "--max-vram=4G", "--max-rss=4G")

    def ranks_after_more_steps():
        done = len(lines_of("steps.1"))
        job.until(lambda: len(lines_of("steps.1")) > done + 60)
        return json.loads(run("status", "--json").out)["jobs"][0]["ranks"]

    # A restart that comes before the libraries are loaded is cold.
    while not are_warm(ranks := ranks_after_more_steps()):
        touch("crash")
        job.until(lambda: not (WORK / "crash").exists())
    assert [rank["vram_bytes"] > 400 << 20 for rank in ranks] == [True, True]
    job.signal(signal.SIGTERM)
    assert job.code == 143 and not survivors() and not leftovers()
    assert "ValueError: a bad batch" in job.err.split("rankrun: rank 1 ")[1]
    assert "rankrun: rank 0" not in job.err


@pytest.mark.parametrize("framework", ["ddp", "trainer"])
def test_a_crash_on_another_node_is_blamed_and_the_job_goes_on(framework):
    nodes = make_nodes("a", "b")
    flags = [*meeting_flags("c10d", nodes[0], 2), "--max-restarts=1", "--checkpoint-dir=out"]
    jobs = [
        node.start(*flags, JOB, framework, 300, "crash", env=with_cuda(*cards(1), node=node.name))
        for node in nodes
    ]
    jobs[0].until(lambda: len(lines_of("steps.1")) > 60)
    touch("crash")
    for job in jobs:
        assert job.code == 0 and "rankrun: rank 1 " in job.err and "rankrun: rank 0" not in job.err
    assert 300 < len(lines_of("steps.1")) <= 350


@pytest.mark.parametrize("torch", CUDA_PYTHONS)
def test_pinned_batches_are_those_of_a_run_without_renewal(torch):
    env, job = with_cuda(*cards(1), torch=torch), JOBS / "random_batches.py"
    renewed = run("--max-rss=3G", "--renew-loaders-at=1%", "--report=report.json", job, env=env)
    assert "alone" not in renewed.err and report()["loader_renewals"] >= 15
    plain = Process(CUDA_PYTHONS[torch], job, renewed.out, env=env)
    assert plain.code == 0 and json.loads(plain.out) == json.loads(renewed.out)


def test_a_rank_that_left_at_once_is_not_said_to_run_no_python():
    source = """
        import torch, torch.distributed as dist
        torch.cuda.set_device(RANK); dist.init_process_group("nccl")
        dist.barrier(); RANK or os._exit(0); dist.barrier()
    """
    job = start("--nproc=2", "--stall-warning=3", script(source), env=with_cuda(*cards(2)))
    job.until(lambda: "rankrun: " in job.err)
    job.signal(signal.SIGTERM)
    assert job.code == 143 and "come to its end" in job.err and "runs no Python" not in job.err


def test_the_example_of_a_gpu_leak_is_named():
    job = run("--max-vram=1G", EXAMPLES / "leak_on_gpu.py", env=with_cuda(*cards(1)), expect=137)
    assert "seems to be leaking GPU memory" in job.err and "predictions, a list" in job.err
