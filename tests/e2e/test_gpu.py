"""GPU holders, on simulated GPUs."""

import signal

import pytest
from gpus import gpu_device_files, simulated_gpus
from harness import (
    PYTHON,
    Process,
    lines_of,
    processes,
    report,
    run,
    run_folders,
    script,
    start,
    state_of,
    survivors,
    touch,
    until,
)
from sandbox import libc

TWO_GPUS = ("gpu 8000 0", "gpu 8000 1")


def warned_at_start(env, *flags, source="wait_for('go')"):
    job = start(*flags, script(source), env=env)
    job.until(lambda: "\n" in job.err)
    touch("go")
    assert job.code == 0
    return job.err


@pytest.mark.parametrize(
    ("nvml", "facts", "kind"),
    [
        (".", [], "compute"),
        (".", [], "graphics"),
        (".", [], "mps"),
        ("oldest", [], "compute"),
        (".", ["stride 32"], "compute"),
        (".", ["stride 16"], "compute"),
        (".", ["grow 40"], "compute"),
        (".", ["mig"], "compute"),
    ],
)
def test_a_stranger_on_the_jobs_gpu_is_named_whatever_the_driver(nvml, facts, kind):
    stranger = Process("sleep", "999").pid
    uses = [(7001, 10), (7002, -1), (stranger, 6000)]
    listed = [f"process 1 {pid} {mib} {kind} 0" for pid, mib in uses]
    env = simulated_gpus(*TWO_GPUS, *facts, *listed, nvml=nvml)
    assert warned_at_start(env, "--nproc=2") == (
        "rankrun: GPU 1 already has 5.9 GiB of 7.8 GiB in use, "
        f"by sleep 999 (pid {stranger}) and 2 more\n"
    )
    assert survivors() == {stranger}


def test_memory_that_is_listed_under_nobody_is_mentioned():
    assert "does not list" in warned_at_start(
        simulated_gpus("gpu 8000 -1", "used 0 5000", "list 3")
    )


def test_other_gpus_and_small_users_are_not_mentioned():
    env = simulated_gpus(
        *TWO_GPUS, "process 0 7001 6000 compute 0", "process 1 7002 300 graphics 0"
    )
    assert run(script("use_gpu(5000, 1)"), env={**env, "CUDA_VISIBLE_DEVICES": 1}).err == ""


@pytest.mark.parametrize("fact", ["init 9", "init 18", "list 15", "hang init", "hang list"])
def test_a_broken_or_hung_driver_stops_nothing(fact):
    env = simulated_gpus(*TWO_GPUS, fact)
    job = start("--max-restarts=1", script("ATTEMPT or sys.exit(1); ready(); idle()"), env=env)
    job.marked("ready.0", *["gpus.hung"] * fact.startswith("hang"))
    job.signal(signal.SIGTERM)
    assert job.code == 143
    assert processes() == {}


def slow_release(holder):
    """A rank whose memory the driver goes on listing for as long as `holder` lives."""
    return script(f"""
        if ATTEMPT == 1:
            sys.exit(open("/proc/{holder}/stat").read().split()[2] != "Z")
        use_gpu(2048, listed_while={holder}); ready(); sys.exit(3)
    """)


def test_a_restart_waits_until_the_memory_is_released():
    holder = Process("sleep", "999")
    job = start("--max-restarts=1", slow_release(holder.pid), env=simulated_gpus(*TWO_GPUS))
    (rank,) = job.marked("ready.0")
    until(lambda: state_of(rank) is None)
    holder.signal(signal.SIGKILL)
    assert job.code == 0


def test_memory_that_is_never_released_is_named_and_not_restarted_onto():
    gpu_device_files()
    holder = Process(PYTHON, script("os.open('/dev/nvidia0', 0); mark('holder'); idle()"))
    holder.marked("holder")
    flags = ["--max-restarts=1", "--kill-timeout=0.3", "--report=report.json"]
    job = run(*flags, slow_release(holder.pid), env=simulated_gpus(*TWO_GPUS), expect=3)
    assert f"pid {lines_of('ready.0')[0]} is dead but still holds 2.0 GiB on GPU 0" in job.err
    assert f"(pid {holder.pid})" in job.err and "not tried" in job.err
    assert (report()["attempts"], survivors()) == (1, {holder.pid})


def test_unattributed_memory_delays_a_restart_but_does_not_prevent_it():
    source = """
        if ATTEMPT == 0:
            wait_for("go"); use_gpu(2048, listed_as=4000000, listed_while=0); sys.exit(1)
    """
    env = simulated_gpus("gpu 8000 0", "used 0 2000")
    err = warned_at_start(env, "--max-restarts=1", "--kill-timeout=0.3", source=source)
    assert "2.0 GiB on GPU 0" in err and "does not say whose" in err


def test_a_host_pid_that_equals_a_local_one_gets_nobody_signalled():
    stranger = Process("sleep", "999").pid
    run(
        script(f"use_gpu(100, listed_as={stranger}, listed_while=0)"), env=simulated_gpus(*TWO_GPUS)
    )
    assert survivors() == {stranger}


def test_a_process_that_outlasts_sigkill_is_named_with_its_gpu():
    """A process that is being traced from outside stays until its tracer lets it go."""
    gpu_device_files()
    source = """
        child(lambda: (use_gpu(100), mark("stuck"), idle()), detached=True)
        wait_for("go"); sys.exit(3)
    """
    flags = ["--max-restarts=1", "--shutdown-timeout=0", "--kill-timeout=0.3"]
    job = start(*flags, script(source), env=simulated_gpus(*TWO_GPUS))
    (stuck,) = job.marked("stuck")
    ptrace_seize, trace_exit = 0x4206, 0x40
    assert libc.ptrace(ptrace_seize, stuck, None, trace_exit) == 0
    touch("go")
    assert job.code == 3
    assert f"(pid {stuck}) outlasts SIGKILL in state t and holds the GPU /dev/nvidia0" in job.err
    assert "not tried" in job.err
    assert run_folders()


@pytest.mark.parametrize(("order", "used"), [(None, 1), ("PCI_BUS_ID", 0)])
def test_mixed_cards_are_taken_in_cudas_order(order, used):
    env = simulated_gpus("gpu 4000 0", "gpu 8000 1", "used 0 3000", "used 1 3000", "order 1 0")
    err = warned_at_start({**env, "CUDA_DEVICE_ORDER": order})
    assert err.startswith(f"rankrun: GPU {used} already has") and err.count("\n") == 1
