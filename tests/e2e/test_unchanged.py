"""Programs give the same output and status as under plain Python, while rankrun asks all it can."""

import json
import shlex

import pytest
from harness import JOBS, OLD_PYTHON, PYTHON, ROOT, WORK, Process, run, start, touch

PROGRAMS = sorted(path.stem for path in (JOBS / "unchanged").glob("*.py") if path.stem != "asking")
OLDEST, NEWEST = (ROOT / f".deps/python{version}/bin/python" for version in ("3.8", "3.14"))
# 3.11 and 3.13 lay their frames out in ways of their own.
PYTHONS = {"3.8": OLDEST, "3.11": OLD_PYTHON, "3.13": PYTHON, "3.14": NEWEST}
CASES = [
    *((name, one) for name in PROGRAMS if "torch" not in name for one in ("3.8", "3.14")),
    *((name, "3.11") for name in ("tracer", "debugger", "threads", "collector", "torch_peers")),
    *((name, "3.13") for name in ("forks", "torch_compile", "torch_peers")),
]


def outcome(process):
    status = process.code
    return 128 - status if status < 0 else status, *((WORK / name).read_text() for name in "12")


def ask_until_all_is_answered(job, budget_mib):
    """For its stack, again and again. Each time that rankrun has measured it, the job takes another
    twentieth of its budget, until a census has found where."""
    measured = -budget_mib << 20

    def is_answered():
        nonlocal measured
        stacks = start("stacks", "--no-py-spy")
        if stacks.code != 0 or "in while_asked" not in stacks.out:
            return False
        rank = json.loads(run("status", "--json").out)["jobs"][0]["ranks"][0]
        assert rank["ram_bytes"] < 2 * budget_mib << 20, "no census has found the ballast"
        if 0 < rank["ram_bytes"] > measured + (budget_mib << 20) / 40:
            measured = rank["ram_bytes"]
            with open(WORK / "asked", "a") as file:
                file.write("." * (budget_mib // 20))
        return "ballast" in (rank["grows"] or "")

    job.until(is_answered)


@pytest.mark.parametrize(("program", "version"), CASES)
def test_a_program_cannot_tell(program, version):
    line = shlex.join([str(PYTHONS[version]), str(JOBS / f"unchanged/{program}.py")])
    command = "sh", "-c", f"exec {line} >1 2>2"
    touch("asked"), touch("enough")
    plain = outcome(Process(*command))
    assert plain[1] or plain[2]
    (WORK / "enough").unlink()
    budget_mib = 1000 if "torch" in program else 200
    flags = f"--max-rss={budget_mib}M", "--on-budget=warn", "--checkpoint-dir=saves"
    job = start("exec", *flags, "--hang-timeout=10min", "--", *command)
    ask_until_all_is_answered(job, budget_mib)
    touch("enough")
    assert outcome(job) == plain
