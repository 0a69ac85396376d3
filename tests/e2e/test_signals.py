import os
import signal

import pytest
from harness import (
    RANKRUN,
    Process,
    lines_of,
    processes,
    report,
    script,
    start,
    state_of,
    touch,
    until,
)

TWO = "--nproc-per-node=2"
EVERYONE = [f"{who}{rank}" for who in ("rank", "child", "orphan") for rank in (0, 1)]
LISTENERS = """
    def listen(who):
        note_signals(f"{who}{RANK}")
        wait_for("go")
    child(lambda: listen("child"))
    orphan(lambda: listen("orphan"))
    listen("rank")
"""


def listeners(*flags):
    job = start(TWO, "--shutdown-timeout=1h", *flags, script(LISTENERS))
    return job, job.marked(*(f"listening.{who}" for who in EVERYONE))


def signals_got(names=EVERYONE):
    return [[int(line) for line in lines_of(f"got.{who}")] for who in names]


def taken(job, number):
    """Sends a signal and waits until the launcher has read it."""
    job.signal(number)
    status = f"/proc/{job.pid}/status"
    job.until(lambda: not int(open(status).read().split("ShdPnd:")[1].split()[0], 16))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_a_stop_signal_reaches_every_process_once(number):
    job, pids = listeners("--report=report.json")
    os.kill(pids[-1], signal.SIGSTOP)
    os.killpg(job.pid, number)
    job.until(lambda: all(signals_got()))
    touch("go")
    assert job.code == 128 + number
    assert signals_got() == [[number]] * 6
    assert report()["root_cause"]["kind"] == "interrupted"
    assert [rank["exit_code"] for rank in report()["ranks"]] == [0, 0]


def test_a_second_sigterm_does_not_force():
    job, _ = listeners("--report=report.json")
    job.signal(signal.SIGTERM)
    job.until(lambda: all(signals_got()))
    taken(job, signal.SIGTERM)
    touch("go")
    assert job.code == 143
    assert signals_got() == [[signal.SIGTERM]] * 6
    assert [rank["exit_code"] for rank in report()["ranks"]] == [0, 0]


def test_a_second_sigint_forces():
    job, _ = listeners()
    job.signal(signal.SIGINT)
    job.until(lambda: all(signals_got()))
    job.signal(signal.SIGINT)
    assert job.code == 130
    assert processes() == {}


def test_the_shutdown_timeout_holds_on_a_failure_too():
    source = """
        if RANK == 0:
            note_signals("deaf"); idle()
        wait_for("listening.deaf"); sys.exit(7)
    """
    job = start(TWO, "--shutdown-timeout=0.3", script(source))
    assert job.code == 7
    assert "300 ms (--shutdown-timeout)" in job.err
    assert processes() == {}


def test_with_stop_scope_rank_helpers_outlive_their_rank():
    source = """
        def loader():
            note_signals("loader"); wait_for("ping"); mark("pong"); wait_for("got.loader")
        child(loader)
        note_signals("rank"); wait_for("got.rank")
        mark("ping"); wait_for("pong")
        mark("loader was signalled", os.path.exists("got.loader"))
    """
    job = start("--stop-scope=rank", script(source))
    job.marked("listening.rank", "listening.loader")
    job.signal(signal.SIGTERM)
    assert job.code == 143
    assert lines_of("loader was signalled") == ["False"]
    assert signals_got(["rank", "loader"]) == [[signal.SIGTERM]] * 2


def test_under_nohup_sighup_stays_ignored():
    source = "assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN; ready(); wait_for('go')"
    job = Process("nohup", RANKRUN, script(source))
    job.marked("ready.0")
    job.signal(signal.SIGHUP)
    touch("go")
    assert job.code == 0


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_notice_goes_to_the_topmost_handler_only(number):
    source = f"""
        note_signals("script", [{number}])
        loader = child(lambda: (note_signals("loader", [{number}]), wait_for("got.script")))
        wait_for("got.script")  # Python would put off a signal that came just before waitpid
        os.waitpid(loader, 0)
    """
    job = start("--no-python", "bash", "-c", 'trap true EXIT; "$PYTHON_EXEC" "$0"', script(source))
    job.marked("listening.loader")
    job.signal(number)
    assert (job.code, job.err) == (0, "")
    assert signals_got(["script", "loader"]) == [[number], []]


def test_a_notice_that_nobody_handles_goes_to_the_leader():
    job = start(script("ready(); idle()"))
    job.marked("ready.0")
    job.signal(signal.SIGUSR1)
    assert job.code == 128 + signal.SIGUSR1
    assert "no handler for SIGUSR1" in job.err


def test_a_listed_notice_stops_the_job():
    source = "note_signals('rank', [signal.SIGUSR1]); wait_for('got.rank')"
    job = start("--signals-to-handle=SIGTERM,SIGUSR1", "--max-restarts=3", script(source))
    job.marked("listening.rank")
    job.signal(signal.SIGUSR1)
    assert job.code == 128 + signal.SIGUSR1


def test_sigtstp_pauses_every_process_until_sigcont():
    job, pids = listeners()
    job.signal(signal.SIGTSTP)
    until(lambda: {state_of(pid) for pid in [job.pid, *pids]} == {"T"})
    touch("go")
    job.signal(signal.SIGCONT)
    assert (job.code, job.err) == (0, "")


def test_a_shell_with_job_control_never_sees_a_pause():
    source = "ready(); wait_for('go')"
    job = start("--no-python", "bash", "-c", 'set -m; "$PYTHON_EXEC" "$0"; exit', script(source))
    (rank,) = job.marked("ready.0")
    for _ in range(30):
        job.signal(signal.SIGTSTP)
        job.until(lambda: state_of(rank) == state_of(job.pid) == "T")
        job.signal(signal.SIGCONT)
        job.until(lambda: "T" not in processes().values())
    touch("go")
    assert (job.code, job.err) == (0, "")


def test_a_signal_to_every_process_as_slurm_sends_it_is_an_interruption():
    job = start(TWO, "--max-restarts=5", "--report=report.json", script("family(); idle()"))
    job.marked("ready.0", "ready.1")
    os.kill(-1, signal.SIGTERM)
    assert job.code == 143
    assert (report()["root_cause"]["kind"], report()["attempts"]) == ("interrupted", 1)
