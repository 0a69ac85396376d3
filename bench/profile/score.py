"""How often `rankrun profile` names a job's bottleneck, and how close its figures are.

Run it with a Python that has PyTorch, Lightning, Transformers and accelerate, on an idle machine
with two cores or more. A case is right if the kind and the rank are, and it exits 0 only if all
cases and all their lines are. Each job records the true figures itself, as jobs.py describes.

The cases named gpu-* run on simulated GPUs. `scripts/test tests/cuda` installs what they need.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

JOBS = Path(__file__).resolve().parent / "jobs.py"
CUDA_PYTHON = JOBS.parents[2] / ".deps/cuda/bin/python"
WARM_UP_STEPS, PATIENCE_SECONDS = 8, 180


@dataclass(frozen=True)
class Case:
    name: str  # DEVICE-WAY-TITLE
    ranks: int
    kind: str
    slow: str = ""  # what jobs.py plants
    options: str = ""  # for jobs.py
    rank: int | None = None  # the one that holds the other up
    has_share: bool = True  # if not, the job cannot time the planted kind apart from the others

    @property
    def on_gpus(self) -> bool:
        return self.name.startswith("gpu-")

    @property
    def way(self) -> str:
        return self.name.split("-")[1]


HEAVY, BUSY_GPU = "--tokens=512", "--kernel-us=4000"
CASES = [
    Case("cpu-ddp-read", 2, "loader", "read"),
    Case("cpu-ddp-read-one-rank", 2, "loader", "read", "--workers=1 --persistent --epoch=20", 1),
    Case("cpu-ddp-short-epochs", 2, "loader", "read", "--workers=2 --epoch=4 --read-ms=30"),
    Case("cpu-single-augment", 1, "loader", "augment", "--accumulate=2"),
    Case("cpu-trainer-collate", 1, "loader", "collate"),
    Case("cpu-accelerate-stream", 2, "loader", "stream"),
    Case("gpu-ddp-decode", 1, "loader", "decode", "--workers=1 --persistent --kernel-us=600"),
    Case("gpu-fsdp2-read-one-rank", 2, "loader", "read", "--read-ms=25", 0),
    Case("gpu-single-stream", 1, "loader", "stream", "--workers=1 --kernel-us=600"),
    Case("gpu-ddp-part-overlapped", 2, "loader", "read", f"{BUSY_GPU} --read-ms=80 --no-sync"),
    Case("gpu-trainer-read", 2, "loader", "read", "--workers=2 --read-ms=60 --accumulate=2"),
    Case("gpu-lightning-collate", 1, "loader", "collate", "--workers=1"),
    Case("cpu-ddp-metric", 2, "python", "metric", "--two-optimizers"),
    Case("cpu-spawn-log-one-rank", 2, "python", "log", "", 0),
    Case("cpu-lightning-metric", 1, "python", "metric", "--accumulate=2"),
    Case("gpu-single-get-batch", 1, "python", "get_batch", "--accumulate=2 --two-optimizers"),
    Case("gpu-ddp-metric-one-rank", 2, "python", "metric", "", 1),
    Case("gpu-accelerate-log", 2, "python", "log", "--accumulate=2 --kernel-us=400"),
    Case("gpu-ddp-busy", 2, "gpu", "", f"{BUSY_GPU} --workers=1 --two-optimizers"),
    Case("gpu-single-overlapped-read", 1, "gpu", "read", f"{BUSY_GPU} --no-sync"),
    Case("gpu-ddp-overlapped-log", 2, "gpu", "log", f"{BUSY_GPU} --no-sync"),
    Case("gpu-fsdp2-busy", 2, "gpu", "", f"{BUSY_GPU} --accumulate=2", has_share=False),
    Case("gpu-trainer-busy", 1, "gpu", "", f"{BUSY_GPU} --accumulate=2"),
    Case("cpu-single-compute", 1, "compute", "", f"{HEAVY} --accumulate=4"),
    Case("cpu-ddp-compute", 2, "compute", "", f"{HEAVY} --two-optimizers", has_share=False),
    # Slow, but its workers keep ahead of the training.
    Case("cpu-lightning-prefetched", 1, "compute", "read", f"{HEAVY} --workers=2 --read-ms=4"),
    Case("cpu-ddp-save", 2, "saving", "save"),
    Case("cpu-ddp-dcp", 2, "saving", "dcp"),
    Case("cpu-trainer-save", 1, "saving", "save"),
    Case("cpu-lightning-save", 2, "saving", "save", "", 0),
    Case("gpu-ddp-save-rank-0", 2, "saving", "save", "--kernel-us=400", 0),
    Case("gpu-fsdp2-dcp", 2, "saving", "dcp", "--kernel-us=200", has_share=False),
    Case("cpu-ddp-average", 2, "peers", "average"),
    Case("cpu-spawn-gather", 2, "peers", "gather"),
    # As in a small container on a large host. A few threads too many cost too little to be sure.
    Case("cpu-ddp-threads", 2, "cores", "", "--threads=32", has_share=False),
    Case("cpu-spawn-threads", 2, "cores", "", "--threads=64", has_share=False),
]


@dataclass(frozen=True)
class Result:
    profile: dict[str, Any]
    true_share: float | None
    true_pace: float


class Failure(Exception):
    """The job or the profile did not run, so there is nothing to judge."""


def command(case: Case, rankrun: Path, python: Path) -> list[str]:
    script = [str(JOBS), case.way, f"--ranks={case.ranks}", f"--slow={case.slow}"]
    script += ["--kernel-us=1000"] * case.on_gpus + case.options.split()
    script += [f"--only={case.rank}"] * (case.rank is not None)
    if case.way in ("ddp", "fsdp2", "trainer"):
        return [str(rankrun), "--shutdown-timeout=5", f"--nproc-per-node={case.ranks}", *script]
    starter = [str(python)]
    if case.way == "accelerate":
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = f"--main_process_port={free.getsockname()[1]}"
        # --cpu starts one process unless it has MPI. This starts several, and needs no GPU.
        several = ["--multi_gpu", f"--num_processes={case.ranks}"]
        starter = [str(python.parent / "accelerate"), "launch", *several, port]
    return [str(rankrun), "exec", "--shutdown-timeout=5", "--", *starter, *script]


def environment(case: Case, rankrun: Path, python: Path, folder: Path) -> dict[str, str]:
    libraries = rankrun.parent / "tests/simgpu"
    (folder / "gpus").mkdir()
    gpus = {
        "SIMGPU": str(folder / "gpus"),
        "LD_LIBRARY_PATH": str(libraries),
        "LD_PRELOAD": str(libraries / "libcuda.so.1"),
    }
    return {
        "PATH": f"{python.parent}:/usr/bin:/bin",
        "PYTHON_EXEC": str(python),
        "PYTHONDONTWRITEBYTECODE": "1",
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "XDG_STATE_HOME": str(folder / "state"),
        "RANKRUN_STATE_DIR": str(folder),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        **(gpus if case.on_gpus else {}),
    }


def intervals(folder: Path, rank: int, phase: str) -> list[tuple[float, float]]:
    path = folder / f"truth.{rank}"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    rows = (line.split() for line in whole_lines)
    return [(float(start), float(end)) for name, start, end in rows if name == phase]


def steps(folder: Path, rank: int) -> list[float]:
    return [moment for moment, _ in intervals(folder, rank, "step")]


def overlap(span: tuple[float, float], window: tuple[float, float]) -> float:
    return max(0, min(span[1], window[1]) - max(span[0], window[0]))


def truth(case: Case, folder: Path, window: tuple[float, float]) -> tuple[float | None, float]:
    """The share of the planted kind on the affected ranks, and the steps a second."""
    seconds, ends = window[1] - window[0], steps(folder, 0)
    # A step that the window cuts counts in part.
    made = sum(overlap((a, b), window) / (b - a) for a, b in zip(ends, ends[1:], strict=False))
    ranks = range(case.ranks) if case.rank is None else [case.rank]
    spent = sum(overlap(one, window) for r in ranks for one in intervals(folder, r, case.kind))
    return spent / len(ranks) / seconds if case.has_share else None, made / seconds


def run(case: Case, rankrun: Path, seconds: int, folder: Path) -> Result:
    python = CUDA_PYTHON if case.on_gpus else Path(sys.executable)
    env = environment(case, rankrun, python, folder)
    place: dict[str, Any] = {"cwd": folder, "env": env, "stdin": subprocess.DEVNULL}
    with open(folder / "output", "w") as output:
        job = subprocess.Popen(
            command(case, rankrun, python), stdout=output, stderr=output, **place
        )

    def await_steps(are_enough: Callable[[list[float]], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not all(are_enough(steps(folder, rank)) for rank in range(case.ranks)):
            if job.poll() is not None or time.monotonic() > deadline:
                printed = (folder / "output").read_text(errors="replace")[-3000:]
                raise Failure(f"the job makes no steps. It printed:\n{printed}")
            time.sleep(0.1)

    try:
        await_steps(lambda made: len(made) >= WARM_UP_STEPS)
        asking = [str(rankrun), "profile", "--json", "--seconds", str(seconds), str(job.pid)]
        began = time.time()
        answer = subprocess.run(
            asking, capture_output=True, text=True, timeout=seconds + PATIENCE_SECONDS, **place
        )
        ended = time.time()
        if answer.returncode != 0:
            raise Failure(f"the profile ended with {answer.returncode}: {answer.stderr}")
        profile = json.loads(answer.stdout)
        # A phase is written when it ends. This also shows that the job outlives the profile.
        await_steps(lambda made: made[-2] > ended)
    finally:
        job.terminate()
        try:
            job.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            job.kill()
            job.wait()
    # The JSON says how long its window was, but not when it began.
    margin = max(0, ended - began - profile["seconds"]) / 2
    return Result(profile, *truth(case, folder, (began + margin, ended - margin)))


def is_line_right(case: Case, verdict: dict[str, Any]) -> bool | None:
    """None where no line of the user's is at fault, as when a framework saves."""
    is_by_framework = case.kind == "saving" and case.way in ("trainer", "lightning")
    if case.kind not in ("loader", "python", "saving") or is_by_framework:
        return None
    lines = enumerate(JOBS.read_text().splitlines(), 1)
    (marked,) = (number for number, line in lines if line.endswith(f"# At fault: {case.slow}"))
    return Path(verdict["file"] or "").name == JOBS.name and verdict["line"] == marked


def measured_share(case: Case, profile: dict[str, Any]) -> float:
    by_rank = {None: profile, **{one["rank"]: one for one in profile["ranks"]}}
    return float(by_rank.get(case.rank, {}).get("shares", {}).get(case.kind, 0))


def label(kind: str, rank: int | None) -> str:
    return kind if rank is None else f"{kind}@{rank}"


def cell(value: float | None, form: str) -> str:
    return f"{'-' if value is None else format(value, form):>9}"


def spread(errors: list[float]) -> str:
    return f"largest {max(errors):.1f}, median {statistics.median(errors):.1f}" if errors else "-"


def score(cases: list[Case], rankrun: Path, seconds: int, verbose: bool) -> bool:
    verdicts, lines, share_errors, pace_errors = [], [], [], []
    print(f"{'':70}{'share':>18}{'steps a second':>18}")
    print(f"{'':30}{'expected':12}{'given':12}{'verdict':9}{'line':7}" + "     true measured" * 2)
    for case in cases:
        row = f"{case.name:30}{label(case.kind, case.rank):12}"
        try:
            with tempfile.TemporaryDirectory(prefix="job-") as folder:
                result = run(case, rankrun, seconds, Path(folder))
        except (Failure, subprocess.TimeoutExpired, json.JSONDecodeError) as failure:
            verdicts.append("failed")
            print(f"{row}failed: {failure}", flush=True)
            continue
        given, pace = result.profile["verdict"], result.profile["steps_per_second"]
        is_right = (given["kind"], given["rank"]) == (case.kind, case.rank)
        verdicts.append("right" if is_right else "wrong")
        lines.append({True: "right", False: "wrong", None: "-"}[is_line_right(case, given)])
        share = measured_share(case, result.profile) if case.has_share else None
        if share is not None and result.true_share is not None:
            share_errors.append(100 * abs(share - result.true_share))
        pace_errors.append(100 * abs((pace or 0) / result.true_pace - 1))
        row += f"{label(given['kind'], given['rank']):12}{verdicts[-1]:9}{lines[-1]:7}"
        row += cell(result.true_share, ".1%") + cell(share, ".1%")
        print(row + cell(result.true_pace, ".2f") + cell(pace, ".2f"), flush=True)
        if verbose:
            print(f"  {given['text']}\n  {given['advice']}\n  {given['file']}:{given['line']}")
    counts = (f"{verdicts.count(one)} {one}" for one in ("right", "wrong", "failed"))
    print(f"\nVerdicts: {', '.join(counts)}")
    print(f"Lines: {lines.count('right')} right, {lines.count('wrong')} wrong")
    print(f"Error of the shares, in points: {spread(share_errors)}")
    print(f"Error of the steps a second, in percent: {spread(pace_errors)}")
    return set(verdicts) == {"right"} and "wrong" not in lines


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rankrun", type=Path, help="the program to score")
    parser.add_argument("cases", nargs="*", metavar="CASE", help="a name, or a pattern: 'cpu-*'")
    parser.add_argument("--seconds", type=int, default=10, help="how long each profile takes")
    parser.add_argument("--verbose", action="store_true", help="print each verdict and its advice")
    arguments = parser.parse_intermixed_args()
    patterns = arguments.cases or ["*"]
    for pattern in patterns:
        if not any(fnmatch(case.name, pattern) for case in CASES):
            parser.error(f"no case matches {pattern}")
    cases = [case for case in CASES if any(fnmatch(case.name, one) for one in patterns)]
    if not arguments.rankrun.is_file():
        parser.error(f"{arguments.rankrun} is not a file")
    if any(case.on_gpus for case in cases) and not CUDA_PYTHON.exists():
        parser.error("the GPU cases need `scripts/test tests/cuda` first; 'cpu-*' skips them")
    # The jobs inherit this, so that they have the same bottleneck on a larger machine.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    is_perfect = score(cases, arguments.rankrun.resolve(), arguments.seconds, arguments.verbose)
    return 0 if is_perfect else 1


if __name__ == "__main__":
    sys.exit(main())
