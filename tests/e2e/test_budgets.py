"""RAM budgets, the node guard and recycling."""

import re
import resource
import signal
from pathlib import Path

import pytest
from harness import (
    BUILD,
    EXAMPLES,
    leftovers,
    lines_of,
    outsider,
    processes,
    report,
    run,
    script,
    start,
    touch,
)

REPORT = "--report=report.json"
PRELUDE = """
import mmap
from ipclib import *
def touched(fd, mib):
    view = mmap.mmap(fd, mib * MIB); view[::4096] = bytes(mib * 256); return view
def pinned(mib):
    view = touched(-1, mib); view.madvise(mmap.MADV_DONTFORK); return view
def memfd(mib):
    fd = libc.memfd_create(b"x", 0); os.write(fd, hold(mib)); return fd
def segment(mib):
    libc.shmat.restype = ctypes.c_void_p
    address = libc.shmat(sysv_segment(0, mib * MIB), None, 0)
    ctypes.memset(address, 1, mib * MIB); libc.shmdt(ctypes.c_void_p(address))
def removed_segment(mib):
    libc.shmat.restype = ctypes.c_void_p
    made = sysv_segment(time.time_ns() % 999999 + 1, mib * MIB)
    address = libc.shmat(made, None, 0); libc.shmctl(made, 0, None)
    ctypes.memset(address, 1, mib * MIB)
def copy_in_children():
    data = hold(120)
    def copy(): data[::4096] = bytes(120 * 256); idle()
    for _ in range(3): child(copy)
    idle()
"""


@pytest.mark.parametrize(
    ("leak", "place"),
    [
        ("grow(pause=0)", "the rank itself holds"),
        ("orphan(grow); idle()", "1 helper process holds"),
        ("copy_in_children()", "copied after fork"),
        ("grow(lambda mib: os.close(shm(time.time_ns(), mib * MIB)))", "is shared memory"),
        ("grow(lambda mib: touched(-1, mib))", "is shared memory"),
        ("grow(pinned)", "MiB pinned)"),
        ("grow(memfd)", "is shared memory"),
        ("grow(segment)", "is shared memory"),
        ("grow(removed_segment)", "is shared memory"),
        ("in_thread(grow); libc.pthread_exit(0)", "the rank itself holds"),
    ],
    ids=[
        "heap",
        "daemon",
        "copy-on-write",
        "unmapped",
        "anonymous map",
        "pinned",
        "memfd",
        "system v",
        "removed",
        "thread",
    ],
)
def test_a_rank_over_its_budget_is_stopped_and_explained(leak, place):
    source = f"""{PRELUDE}
if RANK == 0:
    note_signals("peer"); wait_for("got.peer"); sys.exit()
wait_for("listening.peer"); {leak}"""
    job = run("--nproc=2", "--max-rss=0:4G,256M", REPORT, script(source), expect=137)
    block = job.err[job.err.rindex("rankrun: ") :]
    assert re.match(r"rankrun: rank 1 .* went over its memory budget after", block)
    assert "of 256 MiB (--max-rss)" in block and place in block and "\n  try " in block
    assert (report()["root_cause"]["kind"], report()["root_cause"]["rank"]) == ("rss_budget", 1)
    assert [rank["exit_code"] for rank in report()["ranks"]] == [0, 137]
    assert (processes(), leftovers()) == ({}, [])


@pytest.mark.parametrize(
    "work",
    [
        "for pid in [child(lambda: time.sleep(0.03)) for _ in range(4)]: os.waitpid(pid, 0)",
        "os.waitpid(os.posix_spawn('/bin/true', ['true'], {}), 0)",
        "view = touched(os.open('/dev/shm/staged', os.O_RDWR), 300); time.sleep(0.1)",
        "view = touched(os.open('/dev/shm/saved', os.O_RDWR), 300); time.sleep(0.1)",
    ],
    ids=["workers come and go", "vfork", "staged data", "saved file"],
)
def test_a_rank_just_under_its_budget_is_never_killed(work):
    assert outsider(PRELUDE + "shm('staged', 300 * MIB)").code == 0
    source = f"""{PRELUDE}
with open("/dev/shm/saved", "w") as file: file.truncate(300 * MIB)
data = hold(220)
for _ in range({3 if "view" in work else 600 if "spawn" in work else 30}):
    {work}"""
    run("--max-rss=256M", script(source))


def test_a_vfork_child_that_is_slow_to_exec_is_not_counted_twice():
    source = """
        os.mkfifo("gate"); data = hold(220)
        def sibling():
            data.clear(); more = hold(10); wait_for("go"); open("gate", "w")
        child(sibling); ready()
        wait_at_gate = (os.POSIX_SPAWN_OPEN, 9, "gate", 0, 0)
        os.posix_spawn("/bin/true", ["true"], {}, file_actions=[wait_at_gate])
    """
    # The warning at 80% comes from a reading.
    job = start("--max-rss=290M", script(source))
    job.marked("ready.0")
    job.until(lambda: "has reached" in job.err)
    touch("go")
    assert job.code == 0


@pytest.mark.parametrize(
    "mapping",
    [
        "view = touched(shm('x', 200 * MIB), 200)",
        "libc.mmap(None, 200 * MIB, 1, 0x8001, fd := os.open('/dev/shm/x', 0), 0); os.close(fd)\n"
        "more = hold(200)",
    ],
    ids=["its own", "staged"],
)
def test_unlinking_a_mapped_segment_adds_nothing(mapping):
    if "touched" not in mapping:
        assert outsider(PRELUDE + "shm('x', 200 * MIB)").code == 0
    source = f"""{PRELUDE}{mapping}
child(lambda: wait_for("go")); ready(); wait_for("unlinked"); last = hold(90); wait_for("go")"""
    job = start("--max-rss=350M", script(source))
    job.marked("ready.0")
    Path("/dev/shm/x").unlink()
    touch("unlinked")
    job.until(lambda: "has reached 8" in job.err)
    touch("go")
    assert job.code == 0


def test_there_is_a_warning_first_and_warn_only_reports():
    source = "data = hold(210); wait_for('more'); more = hold(100); wait_for('go')"
    job = start("--max-rss=256M", "--on-budget=warn", script(source))
    job.until(lambda: re.search(r"has reached 8\d% of its memory budget", job.err))
    touch("more")
    job.until(lambda: "went over" in job.err)
    touch("go")
    assert job.code == 0 and job.err.count("rankrun:") == 2


def test_a_percentage_is_of_the_ranks_share():
    total = int(Path("/proc/meminfo").read_text().split()[1]) / 1024
    flags = ["--nproc=2", f"--max-rss={100 * 200 / total}%"]
    budget = re.search(r"of ([\d.]+) MiB", run(*flags, script("grow()"), expect=137).err)
    assert 0 < float(budget[1]) <= 100.5  # less in a limited cgroup


def test_a_breach_spends_a_restart():
    run("--max-rss=100M", "--max-restarts=1", REPORT, script("ATTEMPT or grow()"))
    assert report()["restarts"] == 1


@pytest.mark.parametrize(
    ("hog", "flags"),
    [("hold(900)", []), ("hold(900)", ["--isolate"]), ("shm('x', 900 * MIB)", [])],
)
def test_the_guard_leaves_a_job_that_is_not_the_main_user(hog, flags):
    outsider(f"{PRELUDE}data = {hog}; mark('hog'); idle()").marked("hog")
    job = start("--min-free-mem=100%", *flags, script("data = hold(600); wait_for('go')"))
    job.until(lambda: "memory that others are using" in job.err)
    touch("go")
    assert job.code == 0


RECYCLED = """
    signal.signal(signal.SIGUSR2, lambda *_: (mark("saved"), os._exit(RANK + 5)))
    mark(f"ready.{RANK}.{os.environ['RANKRUN_ATTEMPT']}")
    wait_for(f"ready.0.{os.environ['RANKRUN_ATTEMPT']}")
    assert ATTEMPT == 0
    if int(os.environ["RANKRUN_ATTEMPT"]) < int(sys.argv[1]):
        data = hold(130 * RANK); idle()
"""
RECYCLE = ["--nproc=2", "--max-rss=200M", "--recycle-at=50%", "--checkpoint-signal=usr2", REPORT]


def test_a_recycle_signals_every_rank_and_spends_no_restart():
    run(*RECYCLE, script(RECYCLED), 2)
    assert len(lines_of("saved")) == 4
    assert [report()[key] for key in ("attempts", "recycles", "restarts")] == [3, 2, 0]


def test_short_lived_children_do_not_hide_the_mark():
    source = """
        signal.signal(signal.SIGUSR2, lambda *_: os._exit(0))
        if os.environ["RANKRUN_ATTEMPT"] == "0":
            subprocess.Popen(["sh", "-c", "while :; do /bin/true; done"])
            grow(up_to=136)
    """
    run(*RECYCLE, script(source))
    assert report()["recycles"] == 1


def test_ranks_that_do_not_save_in_time_are_stopped():
    source = """
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        if os.environ["RANKRUN_ATTEMPT"] == "0": data = hold(130); idle()
    """
    assert "--checkpoint-timeout" in run(*RECYCLE, "--checkpoint-timeout=0.1", script(source)).err


def test_a_plain_sigkill_is_not_called_an_oom_kill():
    job = run(REPORT, script("os.kill(os.getpid(), 9)"), expect=128 + signal.SIGKILL)
    assert report()["root_cause"]["kind"] == "signal" and "OOM" not in job.err


def test_ddp_that_leaks_three_budgets_finishes_with_the_same_weights():
    line = ["--nproc=2", "--max-rss=600M", "--recycle-at=90%", REPORT, EXAMPLES / "recycle_ddp.py"]
    healthy = run(*line, "a.pt").out.splitlines()
    leaky = run(*line, "b.pt", "--leak-mib=8").out.splitlines()
    assert report()["recycles"] >= 3
    assert leaky[-1] == healthy[-1] and "240 of 240" in leaky[-1]


@pytest.mark.parametrize(
    ("story", "kind"),
    [
        ("leak_in_rank.py", "the rank's own heap"),
        ("leak_in_loaders.py", "heaps of its loaders"),
        ("leak_by_copy_on_write.py", "copy-on-write"),
    ],
)
def test_each_story_is_announced_and_then_stopped(story, kind):
    job = run("--max-rss=1G", EXAMPLES / story, expect=137)
    blocks = job.err.split("rankrun: ")
    assert kind in blocks[-1] and any(kind in block for block in blocks[:-1])


def test_a_steady_leak_is_forecast():
    """It keeps pace with the clock. One that a busy machine slows down seems to level off."""
    job = script("""
        held, began = [], time.monotonic()
        while True:
            while len(held) < 15 * (time.monotonic() - began): held.append(hold(1))
            time.sleep(0.01)
    """)
    blocks = run("--max-rss=400M", job, expect=137).err.split("rankrun: ")
    assert any("seems to be leaking" in block and "own heap" in block for block in blocks)


def test_a_budget_covers_more_processes_than_the_launcher_has_descriptors():
    job = script("""
        keep = [subprocess.Popen(["/bin/sleep", "999"]) for _ in range(150)]
        child(lambda: grow(up_to=400)); idle()
    """)
    few = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))}
    assert "151 helper processes" in run("--max-rss=200M", job, expect=137, **few).err


def test_a_budget_holds_although_its_recycle_mark_rounds_to_zero():
    deaf = "trap '' USR1; exec \"$0\" 400 5"
    flags = ["--max-rss=8M", "--recycle-at=0.000001%", "--no-python"]
    job = run(*flags, "sh", "-c", deaf, BUILD / "tests/hog", expect=137)
    assert "went over its memory budget" in job.err


def test_growth_in_the_oldest_of_very_many_segments_is_seen():
    job = script("""
        from ipclib import *
        oldest = shm("oldest")
        for n in range(30000): closed_shm(f"small{n}")
        grow(lambda mib: os.posix_fallocate(oldest, os.fstat(oldest).st_size, mib * MIB), up_to=400)
    """)
    assert "in 30001 segments" in run("--max-rss=300M", job, expect=137).err
