"""A slice of bench/diagnosis: one bug for each framework, and one healthy job."""

import sys

import pytest
from harness import RANKRUN, ROOT, WORK, Process

sys.path.append(str(ROOT / "bench/diagnosis"))

import commands  # noqa: E402
import judge  # noqa: E402
from cases import CASES  # noqa: E402


@pytest.mark.parametrize(
    "name, expected",
    [
        ("ddp-loader-segfault", "right"),
        ("spawn-log-and-exit", "right"),
        ("trainer-shape", "right"),
        ("lightning-key-error", "right"),
        ("accelerate-key-error", "right"),
        ("leak-trainer-cache", "right"),
        ("leak-lightning-metric", "right"),
        ("leak-kept-batches", "right"),
        ("leak-cached-method", "right"),
        ("leak-copied-after-fork", "right"),
        ("ddp-healthy-failing-helper", "quiet"),
    ],
)
def test_the_rank_and_the_cause_are_named(name, expected):
    case = CASES[name]
    (WORK / "checkpoints").mkdir()
    (WORK / "checkpoints").chmod(0o777)
    job = Process(*commands.with_rankrun(case, RANKRUN), env=commands.environment(case, WORK))
    ending = judge.of_rankrun(job.code, job.err, WORK / commands.REPORT)
    assert judge.verdict(case, ending) == expected, f"rank {ending.rank}: {ending.explanation}"
