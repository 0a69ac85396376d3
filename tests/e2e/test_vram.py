"""VRAM budgets, against the stand-in driver."""

import pytest
from harness import Process, fake_device_files, fake_gpus, report, run, script, start, touch

GPUS = ("gpu 8000 0", "gpu 8000 1")
REPORT = "--report=report.json"


@pytest.mark.parametrize("budget", ["4000M", "50%", "0:8G,4000M"])
def test_a_trees_use_is_summed_over_gpus(budget):
    fake_device_files()
    source = """
        if RANK == 1: orphan(lambda: (use_gpu(1500, gpu=0), idle()))
        use_gpu(3000, gpu=RANK); idle()
    """
    flags = ["--nproc=2", f"--max-vram={budget}", REPORT]
    job = run(*flags, script(source), env=fake_gpus(*GPUS), expect=137)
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
    env = fake_gpus(*GPUS, "used 0 2000", *facts)
    job = start("--max-vram=500M", script(f"wait_for('use'); {use}; wait_for('go')"), env=env)
    job.until(lambda: job.err)
    touch("use")
    job.until(lambda: "--max-vram cannot be enforced" in job.err)
    touch("go")
    assert job.code == 0 and why in job.err


def test_a_host_pid_that_equals_a_ranks_is_not_charged_to_it():
    fake_device_files()
    source = "use_gpu(7000, opens=False) if RANK else use_gpu(450, 1); wait_for('go')"
    job = start("--nproc=2", "--max-vram=500M", script(source), env=fake_gpus(*GPUS))
    job.until(lambda: "has reached 90%" in job.err)
    touch("go")
    assert job.code == 0


def test_a_strangers_memory_is_not_the_ranks():
    env = fake_gpus(*GPUS, f"process 0 {Process('sleep', '999').pid} 7000 compute 0")
    job = start("--max-vram=500M", script("use_gpu(450); wait_for('go')"), env=env)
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
    job = run("--max-vram=1000M", "--recycle-at=85%", REPORT, script(source), env=fake_gpus(*GPUS))
    assert job.err.count("seems to be leaking GPU memory") == 1
    assert report()["recycles"] == 1
