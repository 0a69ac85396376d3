"""doctor, the preflight, and the driver's error events."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
from gpus import cards, simulated_gpus, with_cuda
from harness import (
    BUILD,
    PYTHON,
    ROOT,
    SANITIZED,
    WORK,
    Process,
    kill_launcher_and_keepers,
    leftovers,
    lines_of,
    report,
    run,
    script,
    start,
    state_of,
    touch,
)
from network import make_nodes, meeting_flags
from sandbox import mount_tmpfs

HAS_GPU = os.path.exists("/dev/nvidiactl")
GPUCHECK = BUILD / "lib/rankrun/gpucheck"
NEEDS_GPUCHECK = pytest.mark.skipif(SANITIZED, reason="gpucheck is not built with sanitizers")
TRAINS = "mark('trained', os.environ['TORCHELASTIC_RESTART_COUNT'])"


def test_doctor_says_what_is_in_force_and_changes_nothing():
    job = start(
        script("import _posixshmem; _posixshmem.shm_open('/leak', os.O_CREAT); ready(); idle()")
    )
    job.marked("ready.0")
    kill_launcher_and_keepers(job)
    gpus = simulated_gpus("gpu 8000 0", f"process 0 {os.getpid()} 3000 compute 0")
    checks = {
        one["name"]: one for one in json.loads(run("doctor", "--json", env=gpus).out)["checks"]
    }
    assert list(checks) == [
        *(
            "containment",
            "cgroup",
            "journal",
            "shm",
            "limits",
            "python",
            "driver",
            "gpu0",
            "slurm",
            "leftovers",
            "kernel",
            "history",
        )
    ]
    assert [checks[name]["status"] for name in ("containment", "journal", "driver")] == ["ok"] * 3
    assert (
        "torch 2.14" in checks["python"]["found"]
        and "(pid 1) with 2.9 GiB" in checks["gpu0"]["found"]
    )
    assert checks["leftovers"]["advice"] == "run rankrun clean" and leftovers() == ["leak"]

    mount_tmpfs("/dev/shm", "64m")
    text = run("doctor", env={"PYTHON_EXEC": "/bin/false"}).out
    assert "warn  shm" in text and "--shm-size" in text and "cannot import torch" in text


def start_checked(command, *flags):
    nodes = make_nodes("a", "b")
    flags = [*meeting_flags("c10d", nodes[0], 2), "--nproc=2", "--max-restarts=2", *flags]
    return nodes, [
        node.start(*flags, f"--preflight-command={command}", script(TRAINS)) for node in nodes
    ]


def test_a_sites_check_runs_on_every_rank_before_training():
    nodes, jobs = start_checked('test ! -e trained && echo "$RANK/$WORLD_SIZE" >> checked')
    assert [(job.code, job.err) for job in jobs] == [(0, "")] * 2
    assert sorted(lines_of("checked")) == ["0/4", "1/4", "2/4", "3/4"]
    assert lines_of("trained") == ["0"] * 4
    assert json.loads(nodes[0].report.read_text())["attempts"] == 1


def test_a_failed_check_names_its_node_and_nothing_trains():
    _, jobs = start_checked('test "$RANK" != 3')
    for job in jobs:
        assert job.code == 125 and "rank 3 (b, pid" in job.err and "failed the preflight" in job.err
    assert not lines_of("trained")


def test_a_stuck_check_is_blamed_and_not_those_that_wait_for_it():
    note = json.dumps({"message": "GPU %s is %s", "waits_for_peers": False}).replace("false", "%s")
    facts = "$LOCAL_RANK $([ $RANK = 3 ] && echo stuck false || echo waiting true)"
    command = f"printf '{note}' {facts} > $TORCHELASTIC_ERROR_FILE; sleep 999"
    _, jobs = start_checked(command, "--preflight-timeout=3")
    for job in jobs:
        assert job.code == 125 and "rank 3 (b, pid" in job.err and "GPU 1 is stuck" in job.err


@pytest.mark.skipif(HAS_GPU, reason="this machine has a GPU driver")
@NEEDS_GPUCHECK
def test_without_a_driver_the_preflight_says_so():
    job = run("--preflight", script(TRAINS), expect=125)
    assert "there is no NVIDIA driver" in job.err
    assert not lines_of("trained")
    hardware = Process(ROOT / "scripts/gpu-check", env={"RANKRUN_BUILD_DIR": BUILD})
    assert hardware.code == 2 and "sees a GPU" in hardware.err


@NEEDS_GPUCHECK
@pytest.mark.parametrize(
    "runtime",
    [
        "nvidia/cuda_runtime/lib/libcudart.so.12",
        "nvidia/cu13/lib/libcudart.so.13",
        "torch/lib/libcudart-d0da41ae.so.11.0",
    ],
)
def test_gpucheck_takes_the_libraries_of_pytorchs_wheels_or_else_of_conda(runtime):
    conda = Path(PYTHON).parents[1] / "lib"
    of_conda = Process(GPUCHECK, PYTHON, "--libraries")
    assert of_conda.code == 0 and of_conda.out.count(f"{conda}/lib") == 2
    for name, real in ((runtime, "libcudart.so"), ("nvidia/nccl/lib/libnccl.so.2", "libnccl.so")):
        (WORK / name).parent.mkdir(parents=True)
        (WORK / name).symlink_to(conda / real)
    (WORK / "torch").mkdir(exist_ok=True)
    (WORK / "torch/__init__.py").touch()
    of_wheels = Process(
        GPUCHECK, PYTHON, "--libraries", env={"PYTHONPATH": WORK, "LD_LIBRARY_PATH": conda}
    )
    assert of_wheels.code == 0
    assert of_wheels.out == f"{WORK}/{runtime} and {WORK}/nvidia/nccl/lib/libnccl.so.2\n"


def preflight(*facts, expect=0, **env):
    env |= with_cuda(*cards(2, 704), *facts, torch=None)
    return run("--preflight", "--nproc-per-node=gpu", script(TRAINS), env=env, expect=expect)


@NEEDS_GPUCHECK
def test_gpucheck_passes_good_gpus():
    job = preflight()
    assert job.out.count("verified") == 2 and "over 2 ranks is correct" in job.out
    assert job.err == "" and lines_of("trained") == ["0", "0"]


@NEEDS_GPUCHECK
@pytest.mark.parametrize(
    "facts, why",
    [
        (["flips 1"], "byte 1048576 of its memory reads"),
        (["broken 1 214 48"], "uncorrectable ECC error"),
        (["exclusive 1", "used 1 1"], "busy or unavailable"),
        (["used 1 600"], "out of memory"),
    ],
)
def test_gpucheck_names_a_bad_gpu(facts, why):
    block = preflight(*facts, expect=125).err.rpartition("rankrun: ")[2]
    assert block.startswith("rank 1 ") and "GPU 1 (0000:A1:00.0)" in block and why in block
    assert not lines_of("trained")


@NEEDS_GPUCHECK
def test_gpucheck_gives_nccls_own_reason():
    assert "no socket interface found" in preflight(expect=125, NCCL_SOCKET_IFNAME="ib0").err


@NEEDS_GPUCHECK
@pytest.mark.parametrize("store", ["launcher", "rank0"])
def test_gpucheck_spans_nodes(store):
    nodes = make_nodes("a", "b")
    flags = [*meeting_flags("c10d", nodes[0], 2), "--preflight", f"--store-host={store}"]
    jobs = [
        node.start(
            *flags, script(TRAINS), env=with_cuda(*cards(1, 704), torch=None, node=node.name)
        )
        for node in nodes
    ]
    assert [job.code for job in jobs] == [0, 0] and "over 2 ranks is correct" in jobs[0].out


def test_budgets_are_not_for_the_preflight():
    check = script("use_gpu(7200); held = hold(200); time.sleep(1.5)")
    flags = ["--max-vram=1G", "--max-rss=100M", "--recycle-at=90%"]
    env = simulated_gpus("gpu 8000 0")
    job = run(*flags, f"--preflight-command={PYTHON} {check}", script(TRAINS), env=env)
    assert job.err == "" and lines_of("trained")


@pytest.mark.parametrize(
    "xid, expected", [("0 79", "Xid 79 on GPU 0"), ("1 79", None), ("0 45", None)]
)
def test_an_xid_of_the_jobs_gpu_is_part_of_the_cause(xid, expected):
    gpus = ["gpu 8000 0", "gpu 8000 1"]
    job = start(
        "--report=report.json",
        "--max-vram=1G",
        script("use_gpu(1000); ready(); idle()"),
        env=simulated_gpus(*gpus),
    )
    (rank,) = job.marked("ready.0")
    job.until(lambda: "has reached" in job.err)  # the driver replays no Xid from before that
    simulated_gpus(*gpus, f"xid {xid}")
    os.kill(rank, signal.SIGABRT)
    assert job.code == 134
    lines = [one["text"] for one in report()["root_cause"]["details"] if one["label"] == "gpu"]
    assert [line[: len(expected or "")] for line in lines] == ([expected] if expected else [])


def test_time_under_ctrl_z_does_not_count_against_the_preflight():
    check = "echo $$ > checking; until [ -e go ]; do sleep 0.01; done"
    job = start("exec", f"--preflight-command={check}", "--preflight-timeout=8", "true")
    job.marked("checking")
    job.signal(signal.SIGTSTP)
    job.until(lambda: state_of(job.pid) == "T")
    time.sleep(8.5)  # the timeout itself
    job.signal(signal.SIGCONT)
    job.until(lambda: state_of(job.marked("checking")[0]) != "T")
    touch("go")
    assert job.code == 0
