"""How often rankrun and torchrun name the rank and the cause of a job's death.

Run it with a Python that has PyTorch, Lightning, Transformers and accelerate. It exits 0 only if
rankrun is never wrong, and every healthy job succeeds under it without a word.

The torchrun column is the same job with torchrun in rankrun's place, judged by its "Root Cause"
section. For a job under `rankrun exec` it is the bare command, judged by what it prints last.
Neither has a memory budget, so a leak runs to its end there, and the cases that are about naming a
leak's variable, a hang or a straggler are left out. judge.py has the rules.

The cases named nccl-* run on simulated GPUs. `scripts/test tests/cuda` installs what they need.
Those with "dies" also run without rankrun, and the explain row is `rankrun explain` on that log.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import commands
import death_cases
import judge
import nccl_cases
import wait_cases
from cases import CASES, Case
from namespaces import isolated

SECONDS_PER_CASE = 180
VERDICTS = ("right", "silent", "wrong", "quiet", "spoke", "failed")


def run(case: Case, command: list[str], folder: Path, **env: str) -> tuple[int | None, str]:
    (folder / "checkpoints").mkdir()
    with open(folder / "stderr", "w") as stderr:
        try:
            status = subprocess.call(
                isolated(command, case.small_folder),
                cwd=folder,
                env={**commands.environment(case, folder), **env},
                stdin=subprocess.DEVNULL,
                stdout=stderr if case in death_cases.DEATHS else subprocess.DEVNULL,
                stderr=stderr,
                timeout=SECONDS_PER_CASE,
            )
        except subprocess.TimeoutExpired:
            status = None
    return status, (folder / "stderr").read_text(errors="replace")


def ending_of(case: Case, launcher: str, rankrun: Path) -> judge.Ending:
    with tempfile.TemporaryDirectory(prefix="job-") as name:
        folder = Path(name)
        gpus = commands.simulated_gpus(folder, rankrun) if case.setup.on_gpus else {}
        report = folder / commands.REPORT
        if launcher == "rankrun":
            status, stderr = run(case, commands.with_rankrun(case, rankrun), folder, **gpus)
            return judge.of_rankrun(status, stderr, report)
        status, stderr = run(case, commands.without_rankrun(case), folder, **gpus)
        if launcher == "torchrun":
            return judge.of_torchrun(status, stderr)
        report.write_bytes(
            subprocess.check_output([rankrun, "explain", "--json", folder / "stderr"])
        )
        return judge.of_rankrun(status, stderr, report, is_from_log=True)


def launchers_of(case: Case) -> list[str]:
    if case in death_cases.DEATHS:
        return ["rankrun", "explain"]
    return ["rankrun"] if kind_of(case) else ["rankrun", "torchrun"]


def show(case: Case, launcher: str, ending: judge.Ending) -> None:
    if case.cause:
        print(f"  expected rank {case.rank} and /{case.grows or case.cause.pattern}/")
    print(f"  {launcher} named rank {ending.rank}, ended with {ending.status}, and printed:")
    print(textwrap.indent(ending.stderr, "    | ", lambda _: True), flush=True)


def kind_of(case: Case) -> str:
    """Of the cases that are not compared with torchrun."""
    if case in death_cases.DEATHS:
        return "gpu deaths"
    if case.setup.on_gpus:
        return "nccl hangs" if case in nccl_cases.HANGS else "nccl pace"
    if case.setup is wait_cases.PACED:
        return "pace"
    return "leaks" if case.grows else "hangs" if case in wait_cases.HANGS else ""


def print_totals(totals: dict[str, Counter[str]]) -> None:
    print(f"\n{'':10}{'with a bug':>24}{'healthy':>24}")
    print(f"{'':10}" + "".join(f"{verdict:>8}" for verdict in VERDICTS))
    for launcher, counts in totals.items():
        print(f"{launcher:10}" + "".join(f"{counts[verdict]:8}" for verdict in VERDICTS))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rankrun", type=Path, help="the program to score")
    parser.add_argument("--only", metavar="REGEX", default="", help="cases whose name matches")
    parser.add_argument("--launcher", choices=["rankrun", "torchrun", "explain"], help="only this")
    parser.add_argument(
        "--show", action="store_true", help="print the output of each miss, or of a lone case"
    )
    parser.add_argument("--jobs", type=int, default=1, help="how many cases to run at once")
    arguments = parser.parse_args()
    known = {**CASES, **wait_cases.CASES, **nccl_cases.CASES, **death_cases.CASES}
    cases = [case for name, case in known.items() if re.search(arguments.only, name)]
    if not cases:
        parser.error(f"no case matches {arguments.only}")
    if not arguments.rankrun.is_file():
        parser.error(f"{arguments.rankrun} is not a file")
    if any(case.setup.on_gpus for case in cases) and not commands.CUDA_PYTHON.exists():
        parser.error(
            "the NCCL cases need `scripts/test tests/cuda` first; --only '^(?!nccl)' skips them"
        )
    if subprocess.call(isolated(["true"], "")) != 0:
        parser.error("the jobs need root or user namespaces")

    totals: dict[str, Counter[str]] = defaultdict(Counter)
    runs = [
        (case, one)
        for case in cases
        for one in launchers_of(case)
        if arguments.launcher in (one, None)
    ]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        endings = pool.map(lambda one: ending_of(one[0], one[1], arguments.rankrun.resolve()), runs)
        for (case, launcher), ending in zip(runs, endings, strict=True):
            verdict = judge.verdict(case, ending)
            totals[launcher == "rankrun" and kind_of(case) or launcher][verdict] += 1
            print(f"{case.name:44}{launcher:10}{verdict}", flush=True)
            if arguments.show and (verdict not in ("right", "quiet") or len(cases) == 1):
                show(case, launcher, ending)
    print_totals(totals)
    ours = sum((totals[kind] for kind in totals if kind != "torchrun"), Counter[str]())
    return 1 if ours["wrong"] or ours["spoke"] or ours["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
