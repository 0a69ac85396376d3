"""rankrun under a real Slurm."""

import json
import os
import pty
import signal

import pytest
from harness import (
    EXAMPLES,
    PYTHON,
    RANKRUN,
    ROOT,
    UID,
    WORK,
    leftovers,
    lines_of,
    parent_of,
    run,
    script,
    state_of,
    touch,
    until,
)
from sandbox import MS_BIND, mount
from slurm import ask, await_end, job_field, slurm, start_slurm, submit

CONFIGS = ROOT / "configs"
SHOW = "import json; mark('seen', json.dumps({**os.environ, 'host': os.uname().nodename}))"
ALL_REDUCE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    mark("sums", int(total))
    dist.destroy_process_group()
"""
SAVES_WHEN_WARNED = """
    name = f"{os.environ.get('SLURM_RESTART_COUNT', 0)}.{os.environ['RANK']}"
    signal.signal(signal.SIGUSR1, lambda *_: mark(f"saved.{name}"))
    mark(f"up.{name}")
    wait_for(f"saved.{name}")
    sys.exit(int(os.path.exists("fail")))
"""


def seen(*names):
    rows = sorted(map(json.loads, lines_of("seen")), key=lambda row: int(row["RANK"]))
    (WORK / "seen").unlink()
    return [tuple(row.get(name) for name in names) for row in rows]


def await_ranks(pattern, count):
    return [int(until(lambda r=rank: lines_of(pattern.format(r)))[0]) for rank in range(count)]


def test_srun_needs_no_other_flag():
    start_slurm()
    assert slurm("srun", "-N3", "rankrun", script(ALL_REDUCE)).code == 0
    assert lines_of("sums") == ["6"] * 3

    assert slurm("srun", "-w", "node[2-3]", "--gres=gpu:2", "rankrun", script(SHOW)).code == 0
    assert seen("host", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID") == [
        (host, rank, "4", "node2", "2.0") for host in ("node2", "node3") for rank in "01"
    ]
    explicit = ["--nproc=3", "--master-port=29555", "--rdzv-id=mine"]
    assert slurm("srun", "-N2", "--gres=gpu:2", "rankrun", *explicit, script(SHOW)).code == 0
    assert seen("MASTER_PORT", "TORCHELASTIC_RUN_ID") == [("29555", "mine")] * 6
    boilerplate = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node1:29500"]
    assert slurm("srun", "-N2", "rankrun", *boilerplate, script(SHOW)).code == 0
    assert seen("host", "WORLD_SIZE") == [("node1", "2"), ("node2", "2")]


def test_partial_steps_of_one_job_run_side_by_side():
    start_slurm()
    job = script(f"""
        {SHOW}
        wait_until(lambda: len(open("seen").readlines()) == 5)
    """)
    steps = [
        f"rankrun slurm {where} -c2 --mem=500M -- {job} &"
        for where in ("-w node1,node2", "-N2 -w node[1,3]")
    ]
    body = "\n".join([*steps, f"srun -N1 -n1 -w node3 -c2 --mem=500M rankrun {job}", "wait"])
    assert await_end(submit("-N3", "-c8", "--mem=2G", body=body)) == ("COMPLETED", "0:0")
    rows = seen("TORCHELASTIC_RUN_ID", "MASTER_PORT", "WORLD_SIZE")
    assert len({row[0] for row in rows}) == len({row[1] for row in rows}) == 3
    assert sorted(row[2] for row in rows) == ["1", "2", "2", "2", "2"]


def test_one_task_per_rank_is_refused_with_the_fix_that_works():
    start_slurm()
    refused = slurm("srun", "-N2", "--ntasks-per-node=2", "rankrun", "--nproc=2", script(SHOW))
    assert refused.code == 2 and "--ntasks-per-node=1" in refused.err and not lines_of("seen")
    each = ["exec", "--slurm-ranks", "--", PYTHON]
    assert slurm("srun", "-N2", "-n3", "rankrun", *each, script(ALL_REDUCE)).code == 0
    assert lines_of("sums") == ["6"] * 3
    fails = script("sys.exit(3) if os.environ['RANK'] == '2' else idle()")
    assert slurm("rankrun", "slurm", "-N2", "-n4", "--", *each, fails).code == 3


@pytest.mark.parametrize(
    ("layout", "srun_flags", "ranks"),
    [
        ("--ntasks-per-node=2 --gpus-per-task=1", "", 4),
        ("--ntasks-per-node=2 --gpus-per-task=1", "--ntasks-per-node 1", 4),
        ("--ntasks-per-node=2 --gpus-per-task=1 -c3", "", 4),
        ("--ntasks=3 --gpus-per-task=1", "", 3),
        ("--ntasks-per-node=2 --gpus-per-node=2", "", 4),
        ("--ntasks-per-node=2 --gres=gpu:2 --gpu-bind=single:1", "", 4),
        ("--gpus=4 --ntasks-per-gpu=1", "", 4),
        ("--gpus=3 --cpus-per-gpu=2 --mem-per-gpu=500M", "", 3),
    ],
)
def test_every_gpu_of_an_allocation_is_used(layout, srun_flags, ranks):
    start_slurm()
    job = submit("-N2", *layout.split(), body=f"exec rankrun slurm {srun_flags} -- {script(SHOW)}")
    assert await_end(job) == ("COMPLETED", "0:0")
    assert seen("WORLD_SIZE") == [(str(ranks),)] * ranks


def test_a_step_that_leaves_gpus_idle_says_so():
    start_slurm()
    advised = f"srun --ntasks=2 --ntasks-per-node=1 rankrun {script(SHOW)}"
    assert await_end(submit("-N2", "-n4", body=advised)) == ("COMPLETED", "0:0")
    assert "rankrun:" not in (WORK / "batch.stdout").read_text()
    assert await_end(submit("-N2", "-n4", "--gpus-per-task=1", body=advised))[0] == "COMPLETED"
    assert (WORK / "batch.stdout").read_text().count("has 1 of the job's 2 GPUs on node1") == 1


def test_the_example_trains_on_two_nodes():
    start_slurm()
    flags = f"--max-restarts=1 {EXAMPLES}/ddp_train.py --checkpoint=model.pt --crash-in-epoch=1"
    job = submit("-N2", body=f"exec rankrun slurm -- {flags} --epochs=2")
    assert await_end(job) == ("COMPLETED", "0:0")
    assert "final weights" in (WORK / "batch.stdout").read_text()


def type_into_a_pty_shell(line, *srun_flags):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{line}; exit\n".encode())
    streams = dict.fromkeys(("stdin", "stdout"), terminal)
    assert slurm("srun", *srun_flags, "--pty", "/bin/bash", "--norc", **streams).code == 0


def test_a_pty_shell_is_no_step_but_what_it_starts_with_srun_is():
    start_slurm()
    type_into_a_pty_shell(f"rankrun {script(SHOW)}", "-N2", "--gres=gpu:2")
    assert seen("WORLD_SIZE") == [("1",)]
    type_into_a_pty_shell(f"srun --overlap -N2 rankrun {script(SHOW)}", "-N2")
    assert seen("WORLD_SIZE") == [("2",)] * 2


@pytest.mark.parametrize(
    ("layout", "command", "ranks"),
    [
        ("-N2", "srun rankrun", 2),
        ("-N2 --gres=gpu:2", "exec rankrun slurm --", 4),
        ("-N2 --gpus-per-node=2 --mem-per-cpu=400M", "exec rankrun slurm --", 4),
        ("-N1", "exec rankrun", 1),
    ],
)
def test_a_job_from_a_pty_shell_is_not_misled_by_that_shells_step(layout, command, ranks):
    start_slurm()
    (WORK / "batch.sh").write_text(f"#!/bin/bash\n{command} {script(SHOW)}\n")
    outer = ["-N2", "--gpus-per-task=1", "--mem=300M"] if "slurm" in command else ["-N2"]
    type_into_a_pty_shell(f"sbatch --parsable -o batch.stdout {layout} batch.sh >id", *outer)
    assert await_end(lines_of("id")[0]) == ("COMPLETED", "0:0")
    assert seen("WORLD_SIZE") == [(str(ranks),)] * ranks


def test_a_batch_script_is_no_step_whichever_step_submitted_it():
    start_slurm()
    job = script(f"{SHOW}; held = hold(300); time.sleep(1.5)")
    (WORK / "batch.sh").write_text(f"#!/bin/bash\nexec rankrun {job}\n")
    inner = "[ $SLURM_PROCID != 0 ] || sbatch --parsable -o batch.stdout -N1 --mem=0 batch.sh >id"
    assert slurm("salloc", "-N2", "--mem=100M", "srun", "sh", "-c", inner).code == 0
    assert await_end(lines_of("id")[0]) == ("COMPLETED", "0:0")
    assert seen("WORLD_SIZE") == [("1",)]


def test_a_job_that_an_array_task_submitted_requeues_only_itself():
    start_slurm()
    other = submit("--array=5", "-w", "node3", body="sleep 999")
    until(lambda: job_field(other, "JobState") == "RUNNING")
    inherited = f"SLURM_ARRAY_JOB_ID={other},SLURM_ARRAY_TASK_ID=5,SLURM_RESTART_COUNT=10"
    exports = "export " + inherited.replace(",", " ")
    job = submit(body=f"{exports}; exec rankrun --requeue {script(SAVES_WHEN_WARNED)}")
    await_ranks("up.10.{}", 1)
    ask("scancel", "--batch", "--signal=USR1", job)
    until(lambda: job_field(job, "JobState") == "PENDING", "the requeue")
    assert job_field(other, "JobState") == "RUNNING"


def test_a_rank_may_submit_a_job_or_start_a_launcher():
    start_slurm()
    of_a_rank = {"TORCHELASTIC_RUN_ID": "earlier"}
    assert slurm("srun", "-N2", "rankrun", script(SHOW), env=of_a_rank).code == 0
    assert seen("WORLD_SIZE") == [("2",)] * 2
    assert slurm("srun", "-N2", "rankrun", "--no-python", "rankrun", script(SHOW)).code == 0
    assert seen("WORLD_SIZE") == [("1",)] * 2


def test_a_task_that_waits_for_another_has_not_hung():
    start_slurm()
    job = script("""
        until = time.monotonic() + 3
        if os.environ["RANK"] == "1": time.sleep(3)
        while time.monotonic() < until: pass
    """)
    srun = slurm(
        "srun", "-n2", "rankrun", "exec", "--slurm-ranks", "--hang-timeout=1", "--", PYTHON, job
    )
    assert srun.code == 0 and srun.err.count("counts only RANKRUN_HEARTBEAT") == 1


def test_an_elastic_job_succeeds_without_the_node_that_it_lost():
    start_slurm()
    job = script("""
        if os.environ["RANKRUN_ATTEMPT"] == "0":
            mark(f"keeper.{os.uname().nodename}", os.getppid())
            idle()
    """)
    wrapper = slurm("rankrun", "slurm", "-N3", "--", "--nnodes=2:3", "--rdzv-backend=c10d", job)
    keepers = wrapper.marked("keeper.node1", "keeper.node2", "keeper.node3")
    os.kill(parent_of(keepers[2]), signal.SIGKILL)
    assert wrapper.code == 0


def test_budgets_and_the_guard_follow_the_steps_memory():
    start_slurm()
    grows = script("grow(up_to=600)")
    over = slurm("srun", "--mem=400M", "rankrun", "--nproc=2", "--max-rss=50%", grows)
    assert over.code == 137 and "of 100 MiB (--max-rss)" in over.err
    guarded = slurm("salloc", "--mem=300M", "srun", "rankrun", grows)
    assert guarded.code == 137 and "the Slurm step has" in guarded.err
    assert slurm("salloc", "srun", "rankrun", script("grow(up_to=400, then=sys.exit)")).code == 0


def test_the_wrapper_gives_the_root_cause_and_stops_gracefully():
    start_slurm()
    fails = script("sys.exit(3) if os.environ['RANK'] == '1' else idle()")
    assert slurm("rankrun", "slurm", "-N3", "--", fails).code == 3
    assert slurm("salloc", "-N2", "--ntasks-per-node=4", "rankrun", "slurm", "--", fails).code == 3
    assert slurm("rankrun", "slurm", "-N2", "--", "missing.py").code == 2

    for number in (signal.SIGTERM, signal.SIGINT):
        job = script(f"""
            def save(*_):
                time.sleep(0.3)
                sys.exit(mark("saved.{number}"))
            signal.signal({number}, save)
            mark(f"up.{number}.{{os.environ['RANK']}}")
            idle()
        """)
        wrapper = slurm("rankrun", "slurm", "-N2", "--", job)
        await_ranks(f"up.{number}.{{}}", 2)
        os.killpg(wrapper.pid, number)
        assert wrapper.code == 128 + number and len(lines_of(f"saved.{number}")) == 2

    pending = slurm("rankrun", "slurm", "--begin=now+1hour", "--", fails)
    until(lambda: "PENDING" in ask("squeue", "-h", "-o", "%T"))
    pending.signal(signal.SIGTERM)
    assert pending.code == 143
    until(lambda: not ask("squeue", "-h"))


def test_the_wrapper_shows_its_line_and_checks_flags_before_queueing():
    job = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 16, "SLURM_JOB_CPUS_PER_NODE": "16(x2),8"}
    shown = run(
        "slurm", "--dry-run", "-p", "gpu", "--requeue", "--", "a b.py", "--dry-run", env=job
    )
    assert shown.out == (
        "env -u SLURM_NTASKS srun --disable-status --export=ALL --kill-on-bad-exit=1 "
        f"--ntasks-per-node=1 --cpus-per-task=8 -p gpu {RANKRUN} "
        "--requeue 'a b.py' --dry-run\n"
    )
    assert "put -- between" in run("slurm", "-N2", "train.py", expect=2).err
    assert "--max-rss" in run("slurm", "--", "--max-rss=40", "train.py", expect=2).err


@pytest.mark.parametrize("tracking", ["linuxproc", "pgid"])
def test_nothing_survives_scancel_and_the_grace_fits_killwait(tracking):
    start_slurm(tracking)
    job = script("""
        import _posixshmem
        rank = os.environ["RANK"]
        _posixshmem.shm_open(f"/leak{rank}", os.O_CREAT | os.O_RDWR)
        note_signals(rank)
        orphan(lambda: (mark(f"orphan.{rank}"), idle()))
        mark(f"up.{rank}")
        idle()
    """)
    number = submit("-N2", body=f"exec rankrun slurm -- --requeue --report=report.json {job}")
    pids = await_ranks("up.{}", 2) + await_ranks("orphan.{}", 2)
    ask("scancel", number)
    assert await_end(number)[0] == "CANCELLED"
    assert [state_of(pid) for pid in pids] == [None] * 4 and not leftovers()
    assert "15" in lines_of("got.0") and "15" in lines_of("got.1")
    assert "SIGKILL for what still ran after 4 s" in (WORK / "batch.stdout").read_text()


@pytest.mark.parametrize("tracking, to_whom", [("linuxproc", ["--batch"]), ("pgid", [])])
def test_a_warned_job_is_requeued_up_to_its_limit(tracking, to_whom):
    start_slurm(tracking)
    job = submit(CONFIGS / "preemptible.sbatch", "--max-requeues=1", script(SAVES_WHEN_WARNED))
    for restart in (0, 1):
        await_ranks(f"up.{restart}.{{}}", 4)
        ask("scancel", *to_whom, "--signal=USR1", job)
        await_ranks(f"saved.{restart}.{{}}", 4)
        if restart == 0:
            until(lambda: job_field(job, "JobState") == "PENDING", "the requeue")
            # Not at once: the old run's credentials stay revoked for the rest of the second.
            ask("scontrol", "update", f"job={job}", "StartTime=now+3")
    assert await_end(job) == ("COMPLETED", "0:0") and job_field(job, "Restarts") == "1"
    assert "it has had its 1 requeue" in (WORK / "batch.stdout").read_text()


def test_a_failure_after_the_warning_is_not_requeued():
    start_slurm()
    touch("fail")
    job = submit("-N2", body=f"srun rankrun --requeue {script(SAVES_WHEN_WARNED)}")
    await_ranks("up.0.{}", 2)
    ask("scancel", "--signal=USR1", job)
    assert await_end(job) == ("FAILED", "1:0") and job_field(job, "Restarts") == "0"


def test_the_sbatch_templates_run_as_they_are():
    start_slurm()
    for template, ranks in (("one-node.sbatch", 2), ("many-nodes.sbatch", 4)):
        assert await_end(submit(CONFIGS / template, script(SHOW))) == ("COMPLETED", "0:0")
        assert seen("WORLD_SIZE") == [(str(ranks),)] * ranks


def test_the_epilog_cleans_after_a_step_that_was_killed_outright():
    (WORK / "bin").mkdir()
    (WORK / "bin/rankrun").symlink_to(RANKRUN)
    mount(WORK / "bin", "/usr/local/bin", flags=MS_BIND)
    start_slurm(extra=f"Epilog={CONFIGS}/slurm-epilog.sh")
    job = script("""
        import _posixshmem
        _posixshmem.shm_open("/leak", os.O_CREAT | os.O_RDWR)
        mark("keeper", os.getppid())
        idle()
    """)
    srun = slurm("srun", "rankrun", job)
    keeper = int(srun.until(lambda: lines_of("keeper"))[0])
    launcher = parent_of(keeper)
    os.kill(launcher, signal.SIGSTOP)
    until(lambda: state_of(launcher) == "T")
    for pid in (keeper, launcher):
        os.kill(pid, signal.SIGKILL)
    assert srun.code == 137
    until(lambda: not leftovers() and not os.listdir(f"/tmp/rankrun-{UID}"), "the epilog")
