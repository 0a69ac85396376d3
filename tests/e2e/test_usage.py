import os
import re
import shutil
import subprocess

import pytest
from gpus import cards, simulated_gpus
from harness import PYTHON, RANKRUN, ROOT, WORK, Process, lines_of, report, run, script
from sandbox import mount_tmpfs

BAD_USAGE = [
    ("--nproc-per-nod3=2 job.py", "did you mean --nproc-per-node?"),
    ("--nproc_per-node=2 job.py", "did you mean --nproc-per-node?"),
    ("-nproc-per-node 2 job.py", "did you mean --nproc-per-node?"),
    ("--master 1 job.py", "--master-addr, --master-port"),
    ("--nproc-per-node= job.py", "shell variable"),
    ("--nproc-per-node job.py", "shell variable"),
    ("--master-addr --master-port 1 job.py", "shell variable"),
    ("--rdzv-id job.py", "shell variable"),
    ("--rdzv-endpoint=:29400 job.py", "shell variable"),
    ("--report job.py data.txt", "shell variable"),
    ("--nproc-per-node=0 job.py", "1 to 4096"),
    ("--nproc-per-node=gpus job.py", "did you mean gpu?"),
    ("--nproc-per-node=gpu job.py", "driver is not loaded"),
    ("--nnodes=3:2 job.py", "MIN <= MAX"),
    ("--node-rank=1 --master-port=29500 job.py", "raise --nnodes"),
    ("--nnodes=2 --master-addr=a:1 job.py", "without a port"),
    ("--nnodes=2 --rdzv-conf=timeout=soon job.py", "not a duration"),
    ("--nproc-per-node=npu job.py", "PyTorch finds no npu"),
    ("--max-rss=40\xa0G job.py", "<no-break space>"),
    ("--master-port=70000 job.py", "0 to 65535"),
    ("--max-restarts -1 job.py", "whole number"),
    ("--rdzv-endpoint=localhost job.py", "needs a port"),
    ("--rdzv-backend=zookeeper job.py", "plug-ins"),
    ("--rdzv-backend=c10 job.py", "did you mean c10d?"),
    ("--logs-specs=mine job.py", "plug-in"),
    ("--max-rss=512 job.py", "512M or 512G"),
    ("--max-rss=1:4G job.py", "from 0 to 0"),
    ("--recycle-at=90% job.py", "add --max-rss"),
    ("--max-rss=1G --recycle-at=0.9 job.py", "like 90%"),
    ("--tee=4 job.py", "3 (both)"),
    ("--standalone=1 job.py", "takes no value"),
    ("-m --no-python job.py", "contradict"),
    ("--use-env job.py", "rankrun launch"),
    ("--report=missing/r.json job.py", "does not exist"),
    ("jbo.py", "did you mean job.py?"),
    ("lanuch job.py", "did you mean launch?"),
    ("exec --nproc-per-node=2 -- true", "starts no ranks"),
    ("exec", "no command"),
    ("", "no script"),
]


@pytest.mark.parametrize(("line", "hint"), BAD_USAGE)
def test_bad_usage_gets_one_line_with_the_fix(line, hint):
    original = script("ready()", "job.py").read_text()
    job = run(
        *filter(None, line.split(" ")),
        expect=2,
        env=simulated_gpus("init 9") if "=gpu " in line else {},
    )
    assert hint in job.err and job.err.count("\n") == 1
    assert (job.out, lines_of("ready.0")) == ("", [])
    assert (WORK / "job.py").read_text() == original


def test_a_bad_variable_is_named_and_reported():
    job = run("--report=report.json", script(""), expect=2, env={"PET_MASTER_PORT": ""})
    assert "PET_MASTER_PORT is empty" in job.err
    assert "PET_MASTER_PORT" in report()["error"]


def test_a_dry_run_shows_sources_and_starts_nothing():
    env = {"PET_NPROC_PER_NODE": 2, "PET_ROLE": "x", "PET_STANDALONE": "true", "SECRET": "hunter2"}
    job = run(
        "--dry-run", "--role=it's", "--log-dir=logs", script("ready()", "a.py"), "$x", env=env
    )
    rows = [line.split() for line in job.out.splitlines()]
    assert ["--nproc-per-node", "2", "#", "PET_NPROC_PER_NODE"] in rows
    assert ["--role", "'it'\\''s'", "#", "command", "line"] in rows
    assert rows.count([PYTHON, "-u", str(WORK / "a.py"), "'$x'"]) == 2
    assert ["RANK=1"] in rows and "hunter2" not in job.out
    assert not lines_of("ready.0") and not (WORK / "logs").exists()


def test_every_option_is_in_the_help_and_the_manual():
    listed = set(re.findall(r"^  (?:-., )?(--[a-z-]+)", run("launch", "--help").out, re.MULTILINE))
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert {"--nproc-per-node", "--use-env", "--linger"} <= listed
    assert [flag for flag in listed if f"`{flag}`" not in manual] == []
    assert run("--version").out.startswith("rankrun 0.")


def test_bash_completion():
    ask = "COMP_WORDS=(rankrun --stop-scope r); COMP_CWORD=2; _rankrun; echo ${COMPREPLY[@]}"
    completion = run("--print-completion", "bash").out
    assert subprocess.check_output(["bash", "-c", completion + ask], text=True) == "rank\n"


def test_launch_passes_the_local_rank_unless_told_not_to():
    echo = script("print(*sys.argv[1:])")
    assert run("launch", echo, "a").out == "--local-rank=0 a\n"
    assert run("launch", "--underscore-local-rank", echo).out == "--local_rank=0\n"
    assert run("launch", "--use_env", echo, "a").out == "a\n"


def test_exec_sets_no_rank_variable_and_rewrites_nothing():
    job = run("exec", "--", "sh", "-c", 'env; echo "$0"; exit 3', "${local_rank}", expect=3)
    assert not any(name in job.out for name in ("RANK=", "MASTER_", "TORCHELASTIC_"))
    assert job.out.endswith("${local_rank}\n") and "the command" in job.err


def test_arguments_are_passed_byte_for_byte():
    words = ["", "a b", "$$", os.fsdecode(b"\xff"), "x" * 120_000, "y" * 120_000, "--n"]
    source = f"assert sys.argv[1:] == {words!r}"
    run(script(source), *words)


def test_python_is_python_exec_else_the_one_beside_rankrun_else_that_on_path():
    for folder in ("env", "path"):
        (WORK / folder).mkdir()
        (WORK / folder / "python3").write_text(f"#!/bin/sh\necho {folder}\n")
        (WORK / folder / "python3").chmod(0o755)
    installed = shutil.copy(RANKRUN, WORK / "env")

    def chosen(launcher, **env):
        job = Process(launcher, script("print('exec')"), env={"PATH": WORK / "path", **env})
        return (job.code, job.out)

    assert chosen(installed) == (0, "exec\n")
    assert chosen(installed, PYTHON_EXEC=None) == (0, "env\n")
    assert chosen(RANKRUN, PYTHON_EXEC=None) == (0, "path\n")
    assert chosen(RANKRUN, PYTHON_EXEC=None, PATH="/nowhere") == (127, "")


@pytest.mark.parametrize(
    ("wanted", "visible", "count"),
    [
        ("gpu", None, 3),
        ("auto", "2,0", 2),
        ("gpu", "GPU-1a,9,0", 1),
        ("auto", "", 0),
        ("cpu", "0", 0),
    ],
)
def test_counting_ranks(wanted, visible, count):
    env = {**simulated_gpus(*["gpu 1000 0"] * 3), "CUDA_VISIBLE_DEVICES": visible}
    job = run("--nproc-per-node", wanted, "--no-python", "echo", env=env)
    assert job.out == "\n" * (count or len(os.sched_getaffinity(0)))


@pytest.mark.parametrize("nvml", ["init 9", "init 18"])
def test_gpus_are_counted_by_cuda_where_nvml_does_not_work(nvml):
    env = simulated_gpus(*cards(5), nvml)
    assert run("--nproc-per-node=auto", "--no-python", "echo", env=env).out == "\n" * 5
    assert "CUDA shows 5 GPUs, but --max-vram cannot" in run("doctor", env=env).out


def test_auto_does_not_take_a_broken_driver_for_no_gpu():
    job = run(
        "--nproc-per-node=auto", script(""), expect=2, env=simulated_gpus("init 18", "cuda 803")
    )
    assert "differ in version" in job.err


def test_numa_binding_needs_no_numactl():
    cpu = max(os.sched_getaffinity(0))
    mount_tmpfs("/sys")
    for path, text in [
        ("bus/pci/devices/0000:a1:00.0/numa_node", 1),
        ("devices/system/node/node1/cpulist", cpu),
    ]:
        os.makedirs(os.path.dirname(f"/sys/{path}"))
        with open(f"/sys/{path}", "w") as file:
            print(text, file=file)
    env = {**simulated_gpus("gpu 1000 0", "gpu 1000 1"), "CUDA_VISIBLE_DEVICES": 1}
    job = run("--numa-binding=node", script("print(*os.sched_getaffinity(0))"), env=env)
    assert job.out == f"{cpu}\n"
