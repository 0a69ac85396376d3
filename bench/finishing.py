"""What naming a leak and finishing the job cost. Usage: python bench/finishing.py [SECTION...]

Run it with the Python of the tests, on an idle machine, after scripts/build.
For the start of a read-only install, which cannot cache bytecode, set PYTHONDONTWRITEBYTECODE=1.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from overhead import ENVIRONMENT, HERE, PAIRS, RANKRUN, compare, measure

START_PYTHONS = """
import statistics, subprocess, sys, time
def once():
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"])
    return time.perf_counter() - began
print(statistics.median(once() for _ in range(30)) * 1000)
"""

# Leaks beside a million objects and a model, and prints its longest step in ms.
HELD_UP = """
import gc, time, torch
model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(500)])
index = [{"file": str(n)} for n in range(1_000_000)]
model(torch.ones(8)).sum().backward()
gc.disable()
kept, longest = [], 0
for step in range(12000):
    began = time.perf_counter()
    kept.append(torch.ones(10_000)); time.sleep(0.001)
    longest = max(longest, time.perf_counter() - began)
print(longest * 1000)
"""


def start() -> None:
    loop = [sys.executable, "-c", START_PYTHONS]
    added = [measure("exec", *loop) - measure("exec", "--no-python-hook", *loop) for _ in range(20)]
    error = statistics.stdev(added) / len(added) ** 0.5
    print(f"the agent adds {statistics.mean(added):.2f} ms to a start (standard error {error:.2f})")


def inquiry() -> None:
    for flags in ([], ["--no-python-hook"]):
        job = ["exec", "--max-rss=1100M", *flags, sys.executable, "-c", HELD_UP]
        print(f"longest step in ms, {flags}:", *(f"{measure(*job):.0f}" for _ in range(PAIRS)))


def renewal() -> None:
    job, flags = [HERE / "caching_job.py", 2560], ["--max-rss=1G", "--renew-loaders-at=80%"]
    compare("throughput with a leak of 10 GiB", [*job, "healthy"], [*flags, *job, "leaks"])


def shell() -> None:
    job = [HERE / "caching_job.py", 200, "healthy"]
    compare("throughput with the flag and no leak", job, ["--renew-loaders-at=80%", *job])


def recycling() -> None:
    flags = ["--max-rss=800M", "--recycle-at=90%", "--checkpoint-dir=out", "--report=report.json"]
    job = HERE.parent / "tests/jobs/leaking_framework.py"
    for framework, ranks in (("trainer", 2), ("lightning", 1)):
        with tempfile.TemporaryDirectory() as folder:
            command = [str(RANKRUN), *flags, f"--nproc={ranks}", str(job), framework, "rank", "320"]
            subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, check=True)
            steps = len(Path(folder, "steps.0").read_text().splitlines())
            recycles = json.loads(Path(folder, "report.json").read_text())["recycles"]
        print(f"{framework}: {recycles} recycles repeat {steps - 320} of 320 steps")


SECTIONS: dict[str, Callable[[], None]] = {
    section.__name__: section for section in (start, inquiry, renewal, shell, recycling)
}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
