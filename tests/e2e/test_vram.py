"""VRAM budgets, against simulated GPUs."""

import os
import signal

import pytest
from gpus import gpu_device_files, simulated_gpus
from harness import (
    WORK,
    named,
    report,
    run,
    script,
    start,
    touch,
)
from sandbox import MS_BIND, mount

GPUS = ("gpu 8000 0", "gpu 8000 1")
REPORT = "--report=report.json"


@pytest.mark.parametrize("budget", ["4000M", "50%", "0:8G,4000M"])
def test_a_trees_use_is_summed_over_gpus(budget):
    gpu_device_files()
    source = """
        if RANK == 1: orphan(lambda: (use_gpu(1500, gpu=0), idle()))
        use_gpu(3000, gpu=RANK); idle()
    """
    flags = ["--nproc=2", f"--max-vram={budget}", REPORT]
    job = run(*flags, script(source), env=simulated_gpus(*GPUS), expect=137)
    assert "4.4 GiB of 3.9 GiB (--max-vram)" in job.err
    assert "1.5 GiB on GPU 0; 2.9 GiB on GPU 1" in job.err
    assert (report()["root_cause"]["kind"], report()["root_cause"]["rank"]) == ("vram_budget", 1)


@pytest.mark.parametrize(
    ("facts", "use", "why"),
    [
        (["init 9"], "pass", "not loaded"),
        (["hang init"], "pass", "does not answer"),
        (["list 4"], "pass", "no permission"),
        ([], "use_gpu(-1)", "WSL"),
        ([], "use_gpu(900, listed_as=4000000)", "host's pids"),
    ],
)
def test_a_budget_that_cannot_be_enforced_says_so(facts, use, why):
    env = simulated_gpus(*GPUS, "used 0 2000", *facts)
    job = start("--max-vram=500M", script(f"wait_for('use'); {use}; wait_for('go')"), env=env)
    job.until(lambda: job.err)
    touch("use")
    job.until(lambda: "--max-vram cannot be enforced" in job.err)
    touch("go")
    assert job.code == 0 and why in job.err


def test_a_host_pid_that_equals_a_ranks_is_not_charged_to_it():
    gpu_device_files()
    source = "use_gpu(7000, opens=False) if RANK else use_gpu(450, 1); wait_for('go')"
    job = start("--nproc=2", "--max-vram=500M", script(source), env=simulated_gpus(*GPUS))
    job.until(lambda: "has reached 90%" in job.err)
    touch("go")
    assert job.code == 0


def test_a_creeping_leak_is_forecast_and_recycled():
    source = """
        signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
        began = time.monotonic()
        while os.environ["RANKRUN_ATTEMPT"] == "0":
            use_gpu(500 + int(25 * (time.monotonic() - began))); time.sleep(0.03)
    """
    job = run(
        "--max-vram=1000M", "--recycle-at=95%", REPORT, script(source), env=simulated_gpus(*GPUS)
    )
    assert job.err.count("seems to be leaking GPU memory") == 1
    assert report()["recycles"] == 1


@pytest.mark.parametrize("growth", ["used 0 3000", "process 0 4000000 3000 compute 0"])
def test_a_neighbours_growth_is_not_taken_for_a_blind_driver(growth):
    gpu_device_files()
    source = "wait_for('go'); time.sleep(2); use_gpu(450); idle()"
    job = start("--max-vram=500M", script(source), env=simulated_gpus(*GPUS, "used 0 2000"))
    job.until(lambda: "already has" in job.err)
    simulated_gpus(*GPUS, "used 0 2000", growth)
    touch("go")
    job.until(lambda: "has reached 90%" in job.err)
    assert "--max-vram cannot" not in job.err and "no figure" not in job.err


def test_unlisted_growth_on_a_gpu_that_the_job_has_open_gives_both_readings():
    gpu_device_files()
    source = "os.open('/dev/nvidia0', 0); idle()"
    job = start("--max-vram=500M", script(source), env=simulated_gpus(*GPUS, "used 0 2000"))
    job.until(lambda: "already has" in job.err)
    simulated_gpus(*GPUS, "used 0 3000")
    job.until(lambda: "that is a neighbour's, unless" in job.err)


def test_a_probe_that_dies_is_replaced():
    source = "use_gpu(450); wait_for('go'); use_gpu(900); idle()"
    job = start("--max-vram=500M", script(source), env=simulated_gpus(*GPUS))
    job.until(lambda: "has reached 90%" in job.err)
    os.kill(*named("rr-gpu-probe"), signal.SIGKILL)
    touch("go")
    assert job.code == 137 and "cannot be enforced" not in job.err


@pytest.mark.parametrize(("by_stranger", "expected"), [(100, "on the GPU"), (60000, "others")])
def test_on_unified_memory_the_node_guard_counts_the_gpu_and_no_swap(by_stranger, expected):
    sizes = {"MemTotal": 64000, "MemAvailable": 500, "SwapTotal": 16000, "SwapFree": 16000}
    lines = (f"{name}: {mib << 10} kB\n" for name, mib in {**sizes, "AnonPages": 2000}.items())
    (WORK / "meminfo").write_text("".join(lines))
    mount(WORK / "meminfo", "/proc/meminfo", flags=MS_BIND)
    env = simulated_gpus("gpu -1 0", f"process 0 1 {by_stranger} compute 0")
    job = start(script("use_gpu(3000); idle()"), env=env)
    job.until(lambda: expected in job.err)
