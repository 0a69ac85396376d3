"""rankrun explain, on what real launchers print. tests/unit has its decisions."""

import gzip
import json
import subprocess

import pytest
from harness import (
    OLD_PYTHON,
    PYTHON,
    RANKRUN,
    WORK,
    Process,
    assert_peak_rss_below,
    run,
    script,
    start,
)

FAILS = """
    import torch.distributed as dist
    dist.init_process_group("gloo"); dist.barrier()
    if RANK == 1: {}["target"]
    dist.barrier()
"""


def cause_in(*logs, **options):
    return json.loads(run("explain", "--json", *logs, **options).out)["root_cause"]


def log_of_torchrun(*arguments, python=PYTHON):
    command = python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    job = Process(*command, *arguments, env={"PYTHON_EXEC": python})
    assert job.code != 0
    (WORK / "job.log").write_text(job.err)
    return job.err


@pytest.mark.parametrize("python", [PYTHON, OLD_PYTHON], ids=["new", "old"])
def test_torchruns_output_and_its_folder_give_the_first_cause(python):
    log = log_of_torchrun("--tee=3", "--log-dir=logs", script(FAILS), python=python)
    for source in ("job.log", "logs"):
        cause = cause_in(source)
        assert (cause["rank"], cause["class"]) == (1, "code")
        assert cause["message"].endswith("KeyError: 'target'")
    number = next(at for at, line in enumerate(log.split("\n"), 1) if "KeyError" in line)
    assert f"\n  line     {number}: KeyError" in run("explain", "job.log").out


def test_a_bare_sigkill_is_said_to_be_unexplained():
    log_of_torchrun(script("RANK and os.kill(os.getpid(), 9); idle()"))
    with open(WORK / "job.log") as log:
        block = run("explain", stdin=log).out
    assert block.startswith("rankrun: rank 1 (") and "was killed by SIGKILL" in block
    assert "a log cannot tell who sent it" in block and "dmesg" in block


def test_a_log_without_a_failure_says_so():
    (WORK / "fine.log").write_text("step 1\nslurmstepd: error: couldn't chdir\n")
    assert "no failure shows in this log (2 lines)" in run("explain", "fine.log").out
    assert cause_in("fine.log") is None


def test_what_cannot_be_read_is_refused():
    (WORK / "empty").mkdir()
    (WORK / "log.gz").write_bytes(gzip.compress(b"KeyError: 1\n"))
    for name, wanted in {"absent": "No such file", "empty": "--tee", "log.gz": "zcat"}.items():
        job = start("explain", name)
        assert job.code == 2 and wanted in job.err and not job.out


def test_a_logs_text_stays_text():
    (WORK / "odd.log").write_bytes(b"[rank0]: ValueError: \x1b]0;title\x07 \xff \xc2\x9b2J\n")
    for flags in ([], ["--json"]):
        printed = subprocess.check_output([RANKRUN, "explain", *flags, WORK / "odd.log"]).decode()
        assert "title" in printed and not {*"\x1b\x07\x9b"} & {*printed}


@pytest.mark.parametrize(
    "piece",
    [
        "x" * 99,
        "[rank{0}]: Traceback (most recent call last):\n"
        + '[rank{0}]:   File "t.py", line 1, in f\n' * 200
        + "[rank{0}]: KeyError: 1\n",
    ],
    ids=["one line", "many ranks"],
)
def test_its_memory_is_bounded(piece):
    job = start("explain", "-", stdin=subprocess.PIPE)
    for number in range(200_000_000 // len(piece) // 1000):
        job.popen.stdin.write(
            "".join(piece.format(number * 1000 + at) for at in range(1000)).encode()
        )
    assert_peak_rss_below(job.pid, 100)
    job.popen.stdin.close()
    assert job.code == 0
