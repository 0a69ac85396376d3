"""What is kept of a run by default, for the morning after."""

import json
import os
import re
import signal
import stat
from pathlib import Path

from harness import WORK, run, script, start, survivors, until
from network import make_nodes

HISTORY = WORK / ".local/state/rankrun/history"
TRUE = ("exec", "true")


def runs():
    return json.loads(run("history", "--json").out)["runs"]


def test_the_last_ending_is_printed_again_and_drawn():
    run(*TRUE)
    failed = run(script("raise KeyError('label')"), "--lr", env={"TOKEN": "hunter2"}, expect=1)
    assert run("history", "last").out.endswith(failed.err[failed.err.index("rankrun: ") :])
    first, second = run("history").out.splitlines()[1:]
    assert "exit 0" in first and "exit 1" in second and second.endswith("--lr")
    assert run("history", first.split()[0]).out.endswith("rankrun: the job finished\n")
    assert "KeyError" in Path(run("report").out.strip()).read_text()
    assert "no past run" in run("history", "nonesuch", expect=1).err
    for path in [HISTORY, *HISTORY.glob("*"), *HISTORY.glob("*/*.json*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
        assert path.is_dir() or "hunter2" not in path.read_text()


def test_crashes_that_were_followed_by_a_restart_keep_their_tracebacks():
    source = """
        import ctypes
        def read_label(row): return row["label"]
        if ATTEMPT < 2: read_label({})
        if ATTEMPT == 2: ctypes.string_at(0)
    """
    job = run("--max-restarts=3", "--max-backoff=0", script(source, "job.py"))
    assert re.search(r": Segmentation fault at job.py:6\n +restart 3 of 3\n  time ", job.err)
    shown = run("history", "last").out
    assert shown.count("line 4, in read_label") == 1 and "line 6 in <module>" in shown
    assert "Extension modules" not in shown


def test_a_short_run_keeps_its_ending_while_many_old_ones_are_pruned():
    run(*TRUE)
    for number in range(20_000):
        (HISTORY / f"{number + 1}-{number:08}-00000000").mkdir()
    run(*TRUE, "marked")
    assert "exit status 0" in run("history", "marked").out


def test_a_killed_launcher_shows_as_that_with_its_last_readings():
    job = start("--max-rss=1G", script("held = hold(100); idle()"))
    job.until(runs)
    job.until(lambda: " MiB of 1" in run("history", "last").out and runs()[0]["state"] == "running")
    job.signal(signal.SIGKILL)
    assert job.code == -signal.SIGKILL
    shown = run("history", "last").out
    assert f"pid {job.pid}) was killed" in shown and "\n  rank 0 " in shown
    until(lambda: not survivors())


def test_it_can_be_turned_off_or_moved():
    run("exec", "--no-history", "true")
    assert not HISTORY.exists() and "no run" in run("history").out
    run(*TRUE, env={"XDG_STATE_HOME": WORK / "state"})
    assert len(list(WORK.glob("state/rankrun/history/*/ending.json"))) == 1


def test_a_home_that_cannot_be_written_costs_the_job_nothing():
    for home in ("/", "/nonexistent", None):
        assert run(*TRUE, env={"HOME": home}).err == ""
        assert "no run is kept" in start_doctor(home)


def start_doctor(home):
    doctor = start("doctor", env={"HOME": home})
    assert doctor.code in (0, 1)
    return doctor.out


def test_it_is_bounded_and_spares_what_runs_and_what_is_not_its_own():
    running = start(script("ready(); idle()"))
    running.marked("ready.0")
    running.until(lambda: list(HISTORY.glob("*/events.jsonl")))
    (HISTORY / "notes.txt").touch()
    for _ in range(105):
        run(*TRUE)
    states = [one["state"] for one in runs()]
    assert states[0] == "running" and len(states) in (100, 101)
    assert (HISTORY / "notes.txt").exists()


def test_a_script_of_that_name_wins():
    script("print('mine')", "history")
    assert run("history").out == "mine\n"
    os.remove("history")
    os.mkdir("history")
    assert "mine" not in run("history").out.split()


def test_the_nodes_of_a_job_on_one_home_are_one_run():
    nodes = make_nodes("a", "b")
    flags = ["--nnodes=2", f"--master-addr={nodes[0].address}", "--no-python"]
    for _ in range(2):
        jobs = [
            node.start(f"--node-rank={rank}", *flags, "sh", "-c", "exit $RANK")
            for rank, node in enumerate(nodes)
        ]
        assert [job.code for job in jobs] == [1, 1]
    assert [sorted(one["hosts"]) for one in runs()] == [["a", "b"]] * 2
    assert "rankrun: rank 1 (b, pid" in run("history", "last").out


def test_a_run_that_the_first_release_of_this_format_kept_is_read():
    folder = HISTORY / "1798286400000-0a1b2c3d-k3x9p2qa"
    folder.mkdir(parents=True)
    header = {"event": "run_started", "version": 1, "host": "n\x1b", "time": 1798286400}
    (folder / "events.jsonl").write_text(json.dumps(header) + "\n")
    ending = {"version": 1, "time": 1798286460, "exit_code": 3, "text": "rank 0 failed\n  why"}
    (folder / "ending.json").write_text(json.dumps(ending))
    shown = run("history", "k3x9").out
    assert "exit status 3\nrankrun: rank 0 failed\n  why\n" in shown and "\x1b" not in shown


def test_a_job_that_finished_after_a_restart_still_tells_of_the_crash():
    run("--max-restarts=1", script("if ATTEMPT == 0: raise ValueError('bad sample')"))
    ending = run("history", "last").out
    assert "the job finished\n  restarts 1\n  first    in attempt 0, rank 0" in ending
    assert re.search(r"ValueError: bad sample\n +restart 1 of 1\n", ending)


def test_each_kind_of_crash_is_told_once_and_the_first_is_never_dropped():
    source = """
    errors = [KeyError, OSError, KeyError, TypeError, IndexError, NameError, RuntimeError]
    errors += [EOFError, ImportError, ValueError]
    if ATTEMPT < len(errors): raise errors[ATTEMPT]()
    """
    run("--max-restarts=10", "--max-backoff=0", script(source))
    told = re.findall(r"(first|then) +in attempt (\d), .*: (\w+)Error", run("history", "last").out)
    assert told == [
        ("first", "0", "Key"),
        ("then", "3", "Type"),
        ("then", "4", "Index"),
        ("then", "5", "Name"),
        ("then", "6", "Runtime"),
        ("then", "7", "EOF"),
        ("then", "8", "Import"),
        ("then", "9", "Value"),
    ]
