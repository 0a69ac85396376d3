"""A disk that never answers, as a dead NFS server: a FUSE mount whose server reads nothing."""

import os
import signal
from pathlib import Path

import pytest
from harness import WORK, lines_of, report, run_folders, script, start, survivors, touch, until
from sandbox import mount

pytestmark = pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK), reason="it needs /dev/fuse")
ON_TERM = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(mark('saved'))); ready(); "


SERVERS = []


def hang(folder):
    SERVERS.append(os.open("/dev/fuse", os.O_RDWR))
    options = f"fd={SERVERS[-1]},rootmode=40000,user_id=0,group_id=0,allow_other"
    mount("dead", folder, "fuse", options=options)


def waits_for_disk(job):
    return any("fuse" in path.read_text() for path in Path(f"/proc/{job.pid}/task").glob("*/wchan"))


def stop(job, status=143):
    job.signal(signal.SIGTERM)
    assert job.code == status
    until(lambda: not survivors())
    os.close(SERVERS.pop())


def make_folder(name):
    (WORK / name).mkdir()
    (WORK / name).chmod(0o777)
    return WORK / name


def test_before_the_first_attempt():
    hang(make_folder("timers"))
    env = {"TORCHELASTIC_ENABLE_FILE_TIMER": 1, "TORCHELASTIC_TIMER_FILE": "timers/fifo"}
    job = start(script("ready()"), env=env)
    job.until(lambda: waits_for_disk(job))
    stop(job)
    assert "before any rank started" in job.err


@pytest.mark.parametrize("flag", ["--redirects=3", "--tee=3"])
def test_while_ranks_run(flag):
    job = start("--log-dir=logs", flag, "--report=report.json", script(ON_TERM + "idle()"))
    job.marked("ready.0")
    hang(WORK / "logs")
    stop(job)
    assert lines_of("saved") and report()["exit_code"] == 143 and not run_folders()


def test_between_attempts():
    source = "ready(); wait_for('fail'); sys.exit(3)"
    job = start("--log-dir=logs", "--redirects=3", "--max-restarts=1", script(source))
    job.marked("ready.0")
    hang(WORK / "logs")
    touch("fail")
    job.until(lambda: "will start once the disk answers" in job.err)
    assert "exited with status 3" in job.err and "does not answer" in job.err
    stop(job)


def test_under_the_report():
    job = start(f"--report={make_folder('out')}/report.json", script("ready(); wait_for('end')"))
    job.marked("ready.0")
    hang(WORK / "out")
    touch("end")
    job.until(lambda: waits_for_disk(job))
    stop(job, 0)
    assert "--report may be missing" in job.err


def test_under_the_file_of_a_rendezvous():
    flags = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file,is_host=0"]
    job = start(*flags, f"--rdzv-endpoint={make_folder('shared')}/meeting", script("ready()"))
    job.until(lambda: "waiting for" in job.err)
    hang(WORK / "shared")
    job.until(lambda: waits_for_disk(job))
    stop(job)
