import os
import re
import signal
import subprocess

from harness import WORK, assert_peak_rss_below, processes, run, run_folders, script, start, touch
from sandbox import mount_tmpfs

FLOOD = """
    for _ in range(2000):
        os.write(1, (b"x" * 999 + b"\\n") * 100)
    ready(); wait_for("go")
"""


def test_no_line_is_torn_or_lost():
    source = """
        for n in range(3000):
            line = f"{RANK} {n} {str(RANK) * (9000 if n % 100 == 0 else 20)}\\n".encode()
            os.write(1 + n % 2, line[:5]); os.write(1 + n % 2, line[5:])
        os.write(1, b"no newline")
    """
    job = start(
        "--nproc=4", "-t3", script(source), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    lines = job.popen.stdout.read().decode().splitlines()
    assert job.code == 0
    whole = re.compile(r"\[default(\d)\]:(\1 \d+ \1{20,}|no newline)")
    assert [line for line in lines if not whole.fullmatch(line)] == []
    assert len(set(lines)) == 4 * 3001
    assert run_folders() == []


def test_a_stuck_reader_costs_neither_the_job_nor_its_log_nor_memory():
    job = start("--tee=1", "--log-dir=logs", script(FLOOD), stdout=subprocess.PIPE)
    job.marked("ready.0")
    assert_peak_rss_below(job.pid, 40)
    touch("go")
    assert job.code == 0
    assert next(WORK.glob("logs/*/*/0/stdout.log")).stat().st_size == 200_000_000
    assert "nothing was reading" in job.err


def test_a_stuck_reader_of_both_streams_does_not_delay_a_stop():
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    job = start(
        "--tee=1",
        script("os.write(1, b'\\n' * 200000); ready()" + FLOOD.replace("\n    ", "\n")),
        **streams,
    )
    job.marked("ready.0")
    job.signal(signal.SIGTERM)
    assert job.code == 143
    assert processes() == {}


def test_output_that_a_reader_never_took_is_reported():
    source = "os.write(1, b'line\\n' * 40000)"
    job = start("--tee=1", "--report=/dev/stdout", script(source), stdout=subprocess.PIPE)
    assert job.code == 0
    assert "KiB of output was not shown" in job.err


def test_a_closed_reader_is_harmless():
    read, write = os.pipe()
    os.close(read)
    touch("go")
    run("--tee=3", script(FLOOD), stdout=write, stderr=write)
    run(
        script("print('to nowhere'); sys.exit(3)"), preexec_fn=lambda: os.closerange(0, 3), expect=3
    )


def test_a_full_disk_is_reported_once_and_the_job_goes_on():
    mount_tmpfs(WORK / "small", "64k")
    source = "for n in range(50000): print(n)\nsys.exit(0 if ATTEMPT else 1)"
    job = run("--tee=1", "--log-dir=small", "--max-restarts=1", script(source))
    assert job.out.count("[default0]:49999\n") == 2
    assert job.err.count("No space left") == 2


def test_each_attempt_keeps_its_logs():
    source = "print('attempt', ATTEMPT); sys.exit(1 - ATTEMPT)"
    run("-r1", "--log-dir=logs/deep", "--max-restarts=1", script(source))
    logs = sorted(WORK.glob("logs/deep/*/attempt_*/0/stdout.log"))
    assert [log.read_text() for log in logs] == ["attempt 0\n", "attempt 1\n"]


def test_redirecting_without_a_log_dir_warns():
    job = run("-r3", script("print('gone')"))
    assert (job.out, "--log-dir" in job.err) == ("", True)
    assert run_folders() == []


def test_a_run_id_cannot_lead_out_of_the_log_dir():
    run("--rdzv-backend=c10d", "--rdzv-id=../../x", "--log-dir=a/b", "--no-python", "true")
    assert [path.name for path in (WORK / "a").iterdir()] == ["b"]
    assert len(list((WORK / "a/b").iterdir())) == 1
