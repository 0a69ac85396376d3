"""However a job ends, none of its processes is left, and nobody else's is touched."""

import os
import re
import resource
import signal
import socket
import threading
from pathlib import Path

import pytest
from harness import (
    AS_USER,
    RANKRUN,
    SANITIZED,
    UID,
    Process,
    children_of,
    lines_of,
    parent_of,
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

TWO = "--nproc-per-node=2"
FAMILY = "family(); idle()"


def test_a_clean_run_is_silent_and_leaves_nothing():
    job = run(TWO, script("print(RANK, end='')"))
    assert (sorted(job.out), job.err) == (["0", "1"], "")
    assert processes() == {}
    assert run_folders() == []


def test_helpers_that_linger_are_ended_and_named():
    job = run(TWO, "--linger=50ms", "--report=report.json", script("family()"))
    assert processes() == {}
    assert "4 processes" in job.err
    assert f"sleep 999 (pid {lines_of('daemon.1')[0]})" in job.err
    assert report()["cleanup"]["processes"] == 4


def test_a_lingering_helper_may_finish_its_work():
    source = """
        rank = os.getpid()
        orphan(lambda: (wait_until(lambda: not os.path.exists(f"/proc/{rank}")), mark("uploaded")))
    """
    assert run("--linger=1h", script(source)).err == ""
    assert lines_of("uploaded")


@pytest.mark.parametrize(
    "sink",
    [
        "open('copy', 'wb', 0).write",
        "socket.create_connection(('127.0.0.1', 7000)).sendall",
    ],
)
def test_a_helper_that_still_writes_or_sends_is_waited_for_and_a_logger_is_not(sink):
    server = socket.create_server(("127.0.0.1", 7000))
    drain = lambda link: all(iter(lambda: link.recv(1 << 20), b""))  # noqa: E731
    threading.Thread(target=lambda: drain(server.accept()[0]), daemon=True).start()
    source = f"""
        import socket
        def upload():
            write = {sink}
            while not os.path.exists("go"): write(bytes(MIB // 10)); time.sleep(0.05)
            mark("uploaded")
        orphan(upload)
        orphan(lambda: wait_until(lambda: mark("log") or time.sleep(0.1)))
    """
    job = start(script(source))
    job.until(lambda: "which is still reading, writing or sending" in job.err)
    touch("go")
    assert job.code == 0 and lines_of("uploaded") and "1 process still ran" in job.err


@pytest.mark.parametrize("victim", ["launcher", "group", "keeper", "rank"])
def test_sigkill_leaves_no_process(victim):
    job = start(TWO, "--report=report.json", script(FAMILY))
    rank, _ = job.marked("ready.0", "ready.1")
    target = {"launcher": job.pid, "group": -job.pid, "keeper": parent_of(rank), "rank": rank}
    os.kill(target[victim], signal.SIGKILL)
    if victim in ("keeper", "rank"):
        assert job.code == 137
        assert processes() == {}
        assert ("its keeper" in job.err) == (victim == "keeper")
    until(lambda: not survivors())
    assert run_folders() == []
    assert report()["exit_code"] == 137


def test_the_kernel_ends_a_ranks_group_if_launcher_and_keeper_die_together():
    job = start(script("child(idle); ready(); wait_for('never')"))
    keeper = parent_of(*job.marked("ready.0"))
    job.signal(signal.SIGSTOP)
    until(lambda: state_of(job.pid) == "T" and state_of(keeper) == "S")
    os.kill(keeper, signal.SIGKILL)
    job.signal(signal.SIGKILL)
    until(lambda: not survivors())


def test_taking_over_from_a_keeper_spares_children_that_are_not_the_jobs():
    shell = 'sleep 999 & echo $! >bystander; exec "$@"'
    job = Process("sh", "-c", shell, "sh", RANKRUN, script(FAMILY))
    bystander, rank = job.marked("bystander", "ready.0")
    os.kill(parent_of(rank), signal.SIGKILL)
    assert job.code == 137
    assert survivors() == {bystander}


def test_taking_over_from_a_keeper_counts_a_process_that_is_slow_to_die_once():
    """A process that is being traced from outside stays until its tracer lets it go."""
    source = "child(lambda: (mark('stuck'), idle()), detached=True); ready(); idle()"
    job = start("--shutdown-timeout=0", "--kill-timeout=0.5", script(source))
    stuck, rank = job.marked("stuck", "ready.0")
    ptrace_seize, trace_exit = 0x4206, 0x40
    assert libc.ptrace(ptrace_seize, stuck, None, trace_exit) == 0
    os.kill(parent_of(rank), signal.SIGKILL)
    assert job.code == 137
    # The rank dies with its keeper, and may be gone before the launcher looks.
    assert re.search("cleaned  (1 process|2 processes)", job.err)


@pytest.mark.skipif(SANITIZED, reason="a sanitizer needs files of its own")
def test_taking_over_from_a_keeper_needs_no_free_descriptor():
    job = start(script(FAMILY))
    keeper = parent_of(*job.marked("ready.0"))
    most = len(os.listdir(f"/proc/{job.pid}/fd")) - 8
    assert Process("prlimit", f"--pid={job.pid}", f"--nofile={most}").code == 0
    os.kill(keeper, signal.SIGKILL)
    assert job.code == 137
    assert processes() == {}


def test_a_stopped_keeper_still_obeys():
    job = start(script(FAMILY))
    os.kill(parent_of(*job.marked("ready.0")), signal.SIGSTOP)
    job.signal(signal.SIGTERM)
    assert job.code == 143
    assert processes() == {}


@pytest.mark.parametrize(
    "body",
    [
        "while True:\n  if os.fork(): os._exit(0)\n  os.setsid()",
        "while True:\n  try: os.fork()\n  except OSError: time.sleep(0.01)",
        "in_thread(lambda: (child(idle), idle())); idle()",
        "in_thread(idle); import ctypes; ctypes.CDLL(None).pthread_exit(0)",
    ],
    ids=["pid hopper", "refilling", "child of a thread", "main thread gone"],
)
def test_elusive_processes_are_caught(body):
    source = f"""
        import resource
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_NPROC, (150, 150))
        orphan(lambda: (ready(), exec({body!r})))
        idle()
    """
    # A user of its own, since the limit on processes counts other tests' too.
    user = {"user": 40000 + os.stat("/proc/self/ns/pid").st_ino % 9999} if AS_USER else {}
    job = start("--shutdown-timeout=0.1", script(source), **user)
    job.marked("ready.0")
    job.signal(signal.SIGTERM)
    assert job.code == 143
    assert processes() == {}


def test_a_restart_waits_for_the_old_processes():
    source = """
        if ATTEMPT == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            mark("old", child(idle, detached=True))
            sys.exit(1)
        assert not os.path.exists("/proc/" + open("old").read().strip())
    """
    run("--max-restarts=1", "--shutdown-timeout=0.2", script(source))


def test_as_pid_1_it_reaps_orphans_and_takes_signals():
    source = """
        for _ in range(20):
            orphan(lambda: mark("short"))
        ready(); idle()
    """
    unshare = ["unshare", "--user", "--map-current-user", "--pid", "--fork", "--mount-proc"]
    outer = Process(*unshare, RANKRUN, script(source))
    outer.marked("ready.0")
    outer.until(lambda: len(lines_of("short")) == 20 and "Z" not in processes().values())
    os.kill(*children_of(outer.pid), signal.SIGTERM)
    assert outer.code == 143


def test_a_proc_of_another_pid_namespace_is_refused():
    unshare = ["unshare", "--user", "--map-current-user", "--pid", "--fork"]
    job = Process(*unshare, RANKRUN, script("ready()"))
    assert job.code == 125
    assert "another PID namespace" in job.err


def test_a_nested_launcher_dies_with_the_outer_one():
    outer = start("exec", "--", RANKRUN, TWO, script(FAMILY))
    outer.marked("ready.0", "ready.1")
    outer.signal(signal.SIGKILL)
    until(lambda: not survivors())


def test_a_rank_starts_with_a_clean_slate():
    def spoil():
        for number in (signal.SIGINT, signal.SIGCHLD, signal.SIGPIPE):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        resource.setrlimit(resource.RLIMIT_NOFILE, (300, 4000))

    with open("/dev/null") as extra:
        options = {"preexec_fn": spoil, "pass_fds": [extra.fileno()]}
        assert run("--no-python", "ls", "/proc/self/fd", **options).out.split() == list("0123")
        kept = run("exec", "ls", "/proc/self/fd", **options).out.split()
        assert str(extra.fileno()) in kept
        status = run("--no-python", "cat", "/proc/self/status", **options).out
        assert run("--no-python", "sh", "-c", "ulimit -n", **options).out == "300\n"
    fields = {line.split(":")[0]: line.split()[1:] for line in status.splitlines()}
    assert int(fields["SigBlk"][0], 16) == int(fields["SigIgn"][0], 16) & 0x7FFFFFFF == 0
    assert fields["NSsid"] == fields["NSpgid"] == fields["NSpid"]


def test_a_state_folder_that_is_not_private_is_not_used():
    trap = Path(f"/tmp/rankrun-{UID}")
    trap.symlink_to("/tmp/work")
    job = start(script("ready(); wait_for('go')"))
    job.marked("ready.0")
    assert list(Path("/var/tmp").glob("rankrun-*/*"))
    assert not list(trap.glob("run-*"))
    touch("go")
    assert (job.code, job.err) == (0, "")
