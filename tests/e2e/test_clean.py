"""`rankrun clean`, and the same work at the next launch."""

import json
import os
import signal
from pathlib import Path

import pytest
from gpus import gpu_device_files, simulated_gpus
from harness import (
    PYTHON,
    RANKRUN,
    UID,
    Process,
    kill_launcher_and_keepers,
    leftovers,
    lines_of,
    outsider,
    run,
    run_folders,
    script,
    start,
    survivors,
    touch,
    until,
)

LEAKY = "from ipclib import *; one_of_each(str(os.getpid())); family(); idle()"


def dead_run(*flags):
    """Returns the pid of its daemon, which survives."""
    job = start(*flags, script(LEAKY))
    job.marked("ready.0")
    kill_launcher_and_keepers(job)
    daemon = int(lines_of("daemon.0")[-1])
    until(lambda: survivors() == {daemon})
    return daemon


def edit_record(**changes):
    (path,) = Path("/tmp").glob("rankrun-*/*/run.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_it_finishes_a_dead_run_and_spares_a_live_one():
    live_job = "from ipclib import *; closed_sem('live'); mark('live'); wait_for('go')"
    daemon = dead_run("--keep-shm=*maybe-new")
    # The launch would finish the dead run itself, if it could see it.
    (hidden,) = run_folders()
    hidden.rename("/tmp/hidden")
    live = start(script(live_job))
    live.marked("live")
    Path("/tmp/hidden").rename(hidden)
    before = leftovers()

    dry = run("clean", "--dry-run")
    assert (
        f"sleep 999 (pid {daemon})" in dry.out and "would clean 1 process, 2 semaphores" in dry.out
    )
    assert leftovers() == before and daemon in survivors()

    found = json.loads(run("clean", "--json", "--yes").out)
    cleaned = {each["state"]: each["cleanup"]["processes"] for each in found["runs"]}
    assert cleaned == {"dead": 1, "alive": 0}
    assert daemon not in survivors()
    assert [name.split("-", 1)[-1] for name in leftovers()] == ["maybe-new", "sem.live"]
    touch("go")
    assert (live.code, run_folders()) == (0, [])


def test_the_next_launch_does_it_before_its_ranks_start():
    daemon = dead_run()
    job = run(
        script(f"print(os.listdir('/dev/shm'), open('/proc/{daemon}/stat').read().split()[2])")
    )
    assert job.out == "[] Z\n" and "an earlier run" in job.err
    assert (leftovers(), run_folders()) == ([], [])


def test_keep_shm_holds_for_a_dead_runs_objects_too():
    dead_run()
    run("clean", "--keep-shm", "nccl-shm-*")
    assert [name[:8] for name in leftovers()] == ["nccl-shm"]


def test_a_reused_pid_is_not_the_runs():
    daemon = dead_run()
    os.kill(daemon, signal.SIGKILL)
    os.waitpid(daemon, 0)
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(daemon - 1))
    assert Process("sleep", "999").pid == daemon
    run("clean")
    assert (survivors(), leftovers()) == ({daemon}, [])


@pytest.mark.parametrize(
    ("changes", "record_stays"),
    [
        ({"host": "elsewhere", "boot_id": "other"}, True),
        ({"container": "other"}, True),
        ({"version": 2}, True),
        ({"version": None}, True),
        ({"boot_id": "before the reboot"}, False),
    ],
)
def test_a_record_from_elsewhere_proves_nothing_here(changes, record_stays):
    daemon = dead_run()
    edit_record(**changes)
    before = leftovers()
    run("clean")
    assert (survivors(), leftovers(), bool(run_folders())) == ({daemon}, before, record_stays)


@pytest.mark.parametrize("tag", ["0", "18446744073709551615", "junk"])
def test_a_damaged_tag_matches_nobody(tag):
    daemon = dead_run()
    edit_record(tag=tag)
    bystander = Process("sleep", "999")
    run("clean")
    assert survivors() == {daemon, bystander.pid}


def test_a_version_1_record_is_read():
    """Stored runs must open in every later release, so this text never changes."""
    dead_run()
    (folder,) = run_folders()
    scope = json.loads((folder / "run.json").read_text())
    assert outsider("open('/dev/shm/old', 'w')").code == 0
    file = os.stat("/dev/shm/old")
    (folder / "journal").write_text(f"\0+ m 0 7 {file.st_dev} {file.st_ino} 0 /dev/shm/old$\0")
    kept = {key: scope[key] for key in ("host", "machine_id", "boot_id", "container", "tag")}
    record = {"version": 1, **kept, "launcher": 5, "started": 1.5, "command": "a.py", "keep": []}
    (folder / "run.json").write_text(json.dumps(record))
    assert "dead run of 'a.py' (launcher pid 5)" in run("clean").out
    assert "old" not in leftovers() and not survivors()


def test_as_a_slurm_epilog_it_cleans_for_the_jobs_user():
    dead_run()
    as_is = {"user": None, "group": None, "extra_groups": None}
    run("clean", env={"SLURM_JOB_UID": UID, "PATH": None, "HOME": None}, **as_is)
    assert (survivors(), leftovers(), run_folders()) == (set(), [], [])


def strays():
    """Returns the environment, an orphaned GPU holder, and the processes that must be spared."""
    gpu_device_files()
    env = simulated_gpus("gpu 8000 0")
    source = """
        from ipclib import *
        stale = ("psm_0123abcd", "cuda.shm.fffe.2a.1", "torch_99999_1_0")
        for name in (*stale, f"torch_{os.getpid()}_1_0", "dataset"):
            closed_shm(name)
        closed_sem("mp-stale"); held = shm("psm_held0000")
        orphan(lambda: (use_gpu(1500), mark("orphan"), idle()))
        orphan(lambda: (mark("no gpu"), idle()))
        child(lambda: (use_gpu(700), mark("has a parent"), idle()))
        idle()
    """
    parent = Process(PYTHON, script(source), env=env)
    orphan, *others = parent.marked("orphan", "no gpu", "has a parent")
    return env, orphan, {parent.pid, *others}


def test_strays_are_listed_and_removed_only_when_asked():
    env, orphan, spared = strays()
    before = leftovers()
    for flags in ([], ["--yes", "--dry-run"]):
        listing = run("clean", *flags, env=env).out
        assert "1.5 GiB" in listing and f"(pid {orphan}) on /dev/nvidia0" in listing
        assert (survivors(), leftovers()) == ({orphan, *spared}, before)
    found = json.loads(run("clean", "--json", env=env).out)["strays"]
    assert [process["pid"] for process in found["processes"]] == [orphan]
    stale = {os.path.basename(each["path"]) for each in found["objects"]}
    assert stale == {"psm_0123abcd", "cuda.shm.fffe.2a.1", "torch_99999_1_0", "sem.mp-stale"}
    assert all(each["bytes"] > 0 and each["age_seconds"] >= 0 for each in found["objects"])

    run("clean", "--yes", env=env)
    assert (survivors(), set(leftovers())) == (spared, set(before) - stale)


@pytest.mark.parametrize(("answer", "left"), [("y", []), ("", ["sem.stale"])])
def test_on_a_terminal_it_asks(answer, left):
    assert outsider("from ipclib import *; closed_sem('stale')").code == 0
    master, slave = os.openpty()
    os.write(master, f"{answer}\n".encode())
    assert Process(RANKRUN, "clean", stdin=slave, stdout=slave).code == 0
    assert leftovers() == left


def test_usage():
    assert "did you mean --dry-run?" in run("clean", "--dryrun", expect=2).err
    assert "--json" in run("clean", "--help").out
    assert run("clean").out == "no dead run\n"
