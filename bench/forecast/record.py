"""Runs job.py under rankrun, and prints the memory curves that the forecast's tests replay.

Usage: record.py RANKRUN FIRST_SEED HEALTHY_RUNS LEAKING_RUNS

Each line has the framework and seed, the part that leaks or "none", when the steps began, and then
for each sample its time and the MiB of the rank itself, its helpers and shared memory.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

FRAMEWORKS, PARTS = ("plain", "trainer", "lightning"), ("own", "helpers", "shared")
RUNS_AT_ONCE = 8  # they mostly sleep


def lines_of(folder: str, name: str) -> list[Any]:
    return [json.loads(line) for line in next(Path(folder).rglob(name)).read_text().splitlines()]


def record(rankrun: Path, seed: int, leaks: bool) -> str:
    framework, part = FRAMEWORKS[seed % 3], PARTS[seed // 3 % 3] if leaks else "none"
    job = [str(Path(__file__).resolve().with_name("job.py")), framework, str(seed), part]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [rankrun, "exec", "--log-dir=logs", "--", sys.executable, *job],
            cwd=folder,
            env={**os.environ, "OMP_NUM_THREADS": "1", "XDG_STATE_HOME": folder},
            capture_output=True,
            check=True,
        )
        events = {event["event"]: event["time"] for event in lines_of(folder, "events.jsonl")}
        rows = lines_of(folder, "memory.jsonl")
    began = events["attempt_started"]
    words = [f"{framework}-{seed}", part, f"{events['steps_began'] - began:.1f}"]
    for row in rows:
        words += [f"{row['time'] - began:.1f}", *(str(kib >> 10) for kib in row["kib"][0][:3])]
    return " ".join(words)


def main() -> None:
    rankrun, (first, healthy, leaking) = Path(sys.argv[1]).resolve(), map(int, sys.argv[2:])
    with ThreadPoolExecutor(RUNS_AT_ONCE) as pool:
        seeds = range(first, first + healthy + leaking)
        for line in pool.map(lambda seed: record(rankrun, seed, seed >= first + healthy), seeds):
            print(line, flush=True)


if __name__ == "__main__":
    main()
