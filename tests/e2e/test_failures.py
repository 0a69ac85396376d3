"""What the closing block, the exit status and the report say."""

import json
import signal
import socket
import subprocess

import pytest
from harness import WORK, Process, lines_of, report, run, script, start, state_of, touch

TWO = "--nproc-per-node=2"
REPORT = "--report=report.json"


def closing_block(job):
    return job.err[job.err.rindex("rankrun: ") :]


def test_the_block_ends_with_the_ranks_own_traceback():
    source = """
        def load():
            raise ValueError("bad <batch> \\x1b[2J")
        load() if RANK == 1 else idle()
    """
    block = closing_block(run(TWO, REPORT, script(source), expect=1))
    cause = report()["root_cause"]
    assert block.startswith(f"rankrun: rank 1 ({socket.gethostname()}, pid {cause['pid']}) exited")
    assert "in load" in block
    assert block.endswith("ValueError: bad <batch> \\x1b[2J\n")
    assert "rank 0" not in block and "sitecustomize" not in block
    assert (cause["kind"], cause["rank"], cause["host"]) == ("exit", 1, socket.gethostname())
    assert cause["message"].endswith("ValueError: bad <batch> \x1b[2J")
    assert [rank["stopped_by_rankrun"] for rank in report()["ranks"]] == [True, False]


def test_a_crash_in_native_code_shows_the_python_stack():
    source = "import ctypes\ndef native(): ctypes.string_at(0)\nnative()"
    block = closing_block(run(REPORT, script(source), expect=128 + signal.SIGSEGV))
    assert "killed by SIGSEGV" in block and "in native" in block
    assert report()["root_cause"]["kind"] == "signal"


def test_the_first_to_raise_is_the_cause_although_it_is_the_last_to_exit():
    source = """
        import atexit
        if RANK == 1:
            atexit.register(lambda: (mark("raised"), idle()))
            raise KeyError("the real one")
        wait_for("raised"); sys.exit(5)
    """
    block = closing_block(run(TWO, script(source), expect=1))
    assert block.startswith("rankrun: rank 1") and "the real one" in block


@pytest.mark.parametrize(
    "before",
    ["sys.excepthook = lambda *_: None", "os.chdir('/'); sys.stderr.close()"],
    ids=["own excepthook", "no stderr"],
)
def test_the_traceback_survives(before):
    assert closing_block(run(script(f"{before}\n1 / 0"), expect=1)).endswith("division by zero\n")


def test_the_traceback_survives_a_signal_handler_that_raises_meanwhile():
    source = """
        signal.signal(signal.SIGCHLD, lambda *_: {}["as PyTorch's does"])
        sys.setprofile(lambda frame, *_: frame.f_code.co_name == "format_exception"
                       and signal.raise_signal(signal.SIGCHLD))
        1 / 0
    """
    assert closing_block(run(script(source), expect=1)).endswith("division by zero\n")


def test_a_caught_exception_is_not_the_cause():
    source = """
        try: 1 / 0
        except Exception: sys.excepthook(*sys.exc_info())
        sys.exit(4)
    """
    assert "division" not in closing_block(run(script(source), expect=4))


def test_an_exit_that_was_caught_is_not_the_cause_of_a_later_one():
    source = """
        heard = set(); sys.addaudithook(lambda event, _: heard.add(event))
        try:
            try: import optional
            except ImportError: sys.exit(1)
        except SystemExit: pass
        wait_until(lambda: "sys._current_exceptions" in heard)  # the agent has looked again
        raise SystemExit(1)
    """
    assert "optional" not in closing_block(run(script(source), expect=1))


def test_an_exit_keeps_its_exception_through_a_slow_cleanup():
    source = """
        try: {}["missing"]
        except KeyError:
            try: sys.exit(1)
            finally: time.sleep(2.5)
    """
    assert closing_block(run(script(source), expect=1)).endswith("KeyError: 'missing'\n")


def test_an_exception_that_ends_in_sys_exit_is_shown_and_ordered():
    source = """
        import atexit
        try:
            if RANK == 0:
                wait_for("closed"); raise RuntimeError("Connection closed by peer")
            raise ValueError("the real one")
        except Exception:
            if RANK == 1:
                mark("closed"); wait_for("victim")
                wait_until(lambda: not os.path.exists("/proc/" + open("victim").read().strip()))
            atexit.register(mark, "victim")
            sys.exit(10 + RANK)
    """
    assert closing_block(run(TWO, script(source), expect=11)).endswith("the real one\n")


def test_the_agent_chains_and_leaves_no_trace():
    (WORK / "site").mkdir()
    (WORK / "site/sitecustomize.py").write_text("THEIRS = True")
    source = """
        import sitecustomize
        assert sitecustomize.THEIRS
        assert os.environ["PYTHONPATH"] == "site"
        assert not [entry for entry in sys.path if "lib/rankrun" in entry]
        for n in range(200): print(n, file=(sys.stdout, sys.stderr)[n % 2])
    """
    job = run(script(source), env={"PYTHONPATH": "site"}, stderr=subprocess.STDOUT)
    assert job.out.split() == [str(n) for n in range(200)]


def test_a_redirected_programs_last_words_are_shown():
    job = run("-r3", "--log-dir=logs", "--no-python", "sh", "-c", "echo oops >&2; exit 9", expect=9)
    assert job.err.endswith("  oops\n") and "/attempt_0/0" in job.err


def test_an_empty_log_folder_is_not_pointed_to():
    assert "/attempt_0/0" not in run("--log-dir=logs", "--no-python", "false", expect=1).err


def test_record_is_honoured_and_passed_up():
    source = """
        from torch.distributed.elastic.multiprocessing.errors import record
        record(lambda: {}["missing"])()
    """
    env = {"TORCHELASTIC_ERROR_FILE": "outer.json"}
    job = run("--no-python-hook", script(source), expect=1, env=env)
    assert closing_block(job).endswith("KeyError: 'missing'\n")
    outer = json.loads((WORK / "outer.json").read_text())["message"]
    assert (outer["message"], outer["errorCode"]) == ("KeyError: 'missing'", 1)


@pytest.mark.parametrize(
    "write",
    [
        "open(path, 'w').write('{\"message\": ')",
        "open(path, 'w').write('[' * 10**7)",
        'open(path, \'w\').write(\'{"message": {"extraInfo": 3}, "timestamp": 1e308}\')',
        "open(path, 'wb').write(os.urandom(999))",
        "os.mkfifo(path)",
        "os.symlink('/dev/zero', path)",
    ],
)
def test_a_malformed_error_file_costs_no_restart(write):
    source = f"path = os.environ['TORCHELASTIC_ERROR_FILE']; {write}; sys.exit(0 if ATTEMPT else 3)"
    run("--max-restarts=1", script(source))


def test_restarts_are_counted_and_run_out():
    job = run(TWO, REPORT, "--max-restarts=2", script("sys.exit(6) if RANK else idle()"), expect=6)
    assert (report()["attempts"], report()["restarts"]) == (3, 2)
    assert [attempt["cause"]["exit_code"] for attempt in report()["history"]] == [6] * 3
    assert "2 of 2, in 250 ms" in job.err and "none left" in closing_block(job)


def test_no_retry_codes():
    job = run(
        REPORT, "--max-restarts=9", "--no-retry-codes=2,5-7", script("exit(4 + ATTEMPT)"), expect=5
    )
    assert report()["attempts"] == 2
    assert "--no-retry-codes" in job.err


def test_a_signal_cuts_the_back_off_short():
    job = start("--max-restarts=999", "--no-python", "false")
    job.until(lambda: "in 1 s" in job.err)
    job.signal(signal.SIGTERM)
    assert job.code == 143


@pytest.mark.parametrize(
    ("text", "mode", "status", "hint"),
    [
        (None, 0, 127, "no such file"),
        ("#!/bin/sh\n", 0o644, 126, "chmod +x"),
        ("#!/bin/sh\r\n", 0o755, 127, "Windows line ending"),
        ("echo\n", 0o755, 126, "#! line"),
    ],
)
def test_a_program_that_cannot_run_is_not_retried(text, mode, status, hint):
    if text:
        (WORK / "program").write_text(text)
        (WORK / "program").chmod(mode)
    job = run(TWO, REPORT, "--max-restarts=3", "--no-python", "./program", expect=status)
    assert hint in job.err and job.err.count("rankrun:") == 1
    assert report()["exit_code"] == status


def test_the_report_of_a_clean_run():
    run(TWO, REPORT, "--no-python", "true")
    wanted = {"version": 1, "exit_code": 0, "root_cause": None, "attempts": 1}
    assert wanted.items() <= report().items()
    assert [rank["exit_code"] for rank in report()["ranks"]] == [0, 0]
    assert not list(WORK.glob(".rankrun*"))


def test_the_file_timer_kills_the_worker_and_not_the_launcher():
    source = """
        from torch.distributed.elastic import timer
        timer.configure(timer.FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"]))
        with timer.expires(after=0.1, scope="step") if ATTEMPT == 0 else timer.expires(after=999):
            ATTEMPT or idle()
    """
    job = run("--max-restarts=1", script(source), env={"TORCHELASTIC_ENABLE_FILE_TIMER": 1})
    assert "timer 'step'" in job.err and "killed by SIGKILL" in job.err


def test_the_file_timer_signals_no_stranger():
    stranger = Process("sleep", "999")
    source = f"""
        import json
        note_signals("rank")
        with open(os.environ["TORCHELASTIC_TIMER_FILE"], "w") as fifo:
            print("garbage", file=fifo)
            for pid, number in (({stranger.pid}, 9), (-1, 9), (os.getpid(), 15)):
                request = dict(pid=pid, scope_id="s", expiration_time=1, signal=number)
                print(json.dumps(request), file=fifo)
        wait_for("got.rank", "go")
    """
    env = {"TORCHELASTIC_ENABLE_FILE_TIMER": 1, "TORCHELASTIC_TIMER_FILE": "timers"}
    job = start(script(source), env=env)
    job.until(lambda: lines_of("got.rank"))
    touch("go")
    assert job.code == 0
    assert state_of(stranger.pid) != "Z"
    assert not (WORK / "timers").exists()


def test_the_message_of_sys_exit_is_kept():
    job = run("--report=report.json", script("sys.exit('the loss is NaN')"), expect=1)
    assert "the loss is NaN" in report()["root_cause"]["traceback"] and "status 1" in job.err
