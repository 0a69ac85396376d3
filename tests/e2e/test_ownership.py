"""What is not the job's is neither charged, signalled nor removed."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from harness import (
    RANKRUN,
    WORK,
    kill_launcher_and_keepers,
    leftovers,
    lines_of,
    outsider,
    parent_of,
    run,
    script,
    start,
    state_of,
    survivors,
    touch,
    until,
)

READ_ALL = "import mmap; data = mmap.mmap(fd, 0, prot=mmap.PROT_READ); data[::4096]; child(idle)"
THEN_GROW = "ready(); wait_for('go'); grow(step=4, pause=0.02)"
# Started by a rank. It makes a segment, and later a child that it does not keep.
DAEMON = """
    from ipclib import *
    closed_shm("of-daemon"); held = hold(150); mark("daemon")
    wait_for("visit"); orphan(lambda: (closed_shm("of-guest"), mark("guest"), idle())); idle()
"""
STARTS_DAEMON = """
    if ATTEMPT == 0:
        subprocess.Popen([sys.executable, "shared_daemon.py"])
    mark("visit"); wait_for("daemon", "guest"); child(idle); ready()
"""


@pytest.mark.parametrize("how", ["unlinked segment", "memfd"])
def test_another_jobs_nameless_memory_is_not_charged(how):
    path = "'/dev/shm/data'" if how != "memfd" else "open('made').read().strip()"
    job = start(
        "--max-rss=100M",
        script(f"""
            mark("begun"); wait_for("made"); fd = os.open({path}, os.O_RDONLY); {READ_ALL}
            {THEN_GROW}
        """),
    )
    job.marked("begun")
    outsider(f"""
        import ctypes
        fd = ctypes.CDLL(None).memfd_create(b"data", 0) if {how == "memfd"} else os.open(
            "/dev/shm/data", os.O_CREAT | os.O_RDWR)
        os.posix_fallocate(fd, 0, 300 * MIB)
        mark("made", f"/proc/{{os.getpid()}}/fd/{{fd}}"); idle()
    """)
    job.marked("ready.0")
    Path("/dev/shm/data").unlink(missing_ok=True)
    touch("go")
    assert job.code == 137 and re.search(r"rank itself holds (9\d|\d{3})", job.err)
    assert "is shared memory" not in job.err


def test_file_pages_of_a_partly_written_private_map_are_not_charged():
    job = start(
        "--max-rss=120M",
        script("""
            import mmap
            file = open("data", "w+b"); file.truncate(500 * MIB)
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            batch = mmap.mmap(-1, 2 * MIB)
            data[: 60 * MIB : 4096] = bytes(60 * 256)
            def load(n):
                batch[::4096]; data[(100 + 100 * n) * MIB : (200 + 100 * n) * MIB : 4096]
                mark(f"loaded.{n}"); idle()
            for n in range(4): child(lambda: load(n))
            wait_for(*(f"loaded.{n}" for n in range(4)))
            grow(lambda mib: (hold(mib), mark("steps"))[0], step=4, pause=0.02)
        """),
    )
    assert job.code == 137 and 6 <= len(lines_of("steps")) < 200


def test_a_stranger_with_a_dead_keepers_pid_is_left_alone():
    source = "signal.signal(signal.SIGTERM, signal.SIG_IGN); ready(); wait_for('end')"
    job = start("--nproc=2", "--max-rss=100M", "--shutdown-timeout=1h", script(source))
    keeper = parent_of(job.marked("ready.0", "ready.1")[0])
    os.kill(keeper, signal.SIGKILL)
    until(lambda: state_of(keeper) is None)
    big = script("child(lambda: (held := hold(300), mark('big'), time.sleep(3), mark('unharmed')))")
    big.write_text(big.read_text() + "\nmark('status', os.waitpid(-1, os.WUNTRACED)[1])")
    # The launcher starts threads and helpers of its own, and one of them could take the pid.
    job.signal(signal.SIGSTOP)
    until(
        lambda: all(state_of(task.name) == "T" for task in Path(f"/proc/{job.pid}/task").iterdir())
    )
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(keeper - 1))
    stranger = outsider(f"exec(open({str(big)!r}).read())")
    job.signal(signal.SIGCONT)
    assert stranger.pid == keeper and stranger.code == 0 and lines_of("status") == ["0"]
    touch("end")
    assert job.code == 137


def test_a_semaphore_set_stays_while_an_earlier_user_lives():
    use = """
        import struct
        from ipclib import *
        def use():
            for change in (1, -1):
                operation = struct.pack("Hhh", 0, change, 0)
                assert libc.semop(libc.semget(0x1234, 1, 0), operation, 1) == 0
    """
    job = start(script(use + "    sysv_semaphores(0x1234); ready(); wait_for('used'); use()"))
    job.marked("ready.0")
    user = outsider(use + "    use(); mark('used'); wait_for('end'); use()")
    assert job.code == 0 and f"(pid {user.pid})" in job.err
    touch("end")
    assert user.code == 0


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (["--keep-shm=cache"], []),
        ([], ["--keep-shm=cache"]),
        ([], ["--keep-shm=cache", "--no-journal"]),
    ],
)
def test_nested_runs_honour_each_others_keep_patterns(outer, inner):
    job = script("from ipclib import *; closed_shm('cache'); closed_shm('other')")
    run("exec", *outer, "--", RANKRUN, *inner, job)
    assert leftovers() == ["cache"]


def test_a_run_that_kills_an_inner_one_cleans_up_after_it():
    job = script("from ipclib import *; closed_shm('inner'); grow()")
    outer = run("exec", "--max-rss=100M", "--", RANKRUN, job, expect=137)
    assert "in 1 segment" in outer.err and not leftovers()


@pytest.mark.parametrize("end", ["success", "restart", "sigterm", "launcher killed", "all killed"])
def test_a_daemon_that_is_left_running_keeps_its_memory_and_its_orphans(end):
    script(DAEMON, "shared_daemon.py")
    ending = {"success": "", "restart": "sys.exit(ATTEMPT == 0)"}.get(end, "idle()")
    flags = [
        "--leave-running=*shared_daemon.py",
        "--max-rss=100M",
        "--max-restarts=1",
        "--linger=0",
    ]
    job = start(*flags, script(f"{STARTS_DAEMON}    {ending}"))
    spared = set(job.marked("daemon", "guest", "ready.0")[:2])
    if end == "all killed":
        kill_launcher_and_keepers(job)
        run("clean")
    elif ending == "idle()":
        job.signal(signal.SIGTERM if end == "sigterm" else signal.SIGKILL)
    assert job.code == {"success": 0, "restart": 0, "sigterm": 143}.get(end, -signal.SIGKILL)
    until(lambda: survivors() == spared)
    assert leftovers() == ["of-daemon", "of-guest"]
    assert "T" not in [state_of(pid) for pid in spared]


def test_a_daemon_is_matched_by_the_name_that_it_gives_itself():
    source = """
        import ctypes
        child(lambda: (ctypes.CDLL(None).prctl(15, b"tmux: server"), mark("daemon"), idle()), True)
        wait_for("daemon")
    """
    job = run("--leave-running=tmux*", "--linger=1h", script(source))
    assert survivors() == set(job.marked("daemon")) and not job.err


def test_the_rank_itself_is_never_left_running():
    shutil.copy("/bin/sleep", WORK / "napper")
    job = start(
        "--leave-running=nap*", "--no-python", "sh", "-c", "echo $$ > up; exec ./napper 999"
    )
    until(lambda: Path(f"/proc/{job.marked('up')[0]}/comm").read_text() == "napper\n")
    job.signal(signal.SIGTERM)
    assert job.code == 143 and not survivors()
    assert "matches the job's own command" in run("exec", "--leave-running=tr*", "true").err
    assert "--isolate" in run("exec", "--leave-running=a", "--isolate", "true", expect=2).err


def test_the_line_on_lingering_helpers_mentions_the_flag():
    assert "--leave-running" in run("--linger=0", script("daemon()")).err


@pytest.mark.parametrize("who", ["outer", "inner"])
def test_nested_runs_leave_each_others_daemons_running(who):
    script(DAEMON, "shared_daemon.py")
    flag = ["--leave-running=*shared_daemon.py"]
    inner = [RANKRUN, *flag * (who == "inner"), "--linger=0", script(STARTS_DAEMON)]
    job = run("exec", *flag * (who == "outer"), "--linger=1h", "--", *inner)
    assert survivors() == set(job.marked("daemon", "guest"))
