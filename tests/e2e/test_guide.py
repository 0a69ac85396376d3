"""Runs the commands of docs/guide.md."""

import re
import sys

import pytest
from harness import RANKRUN, ROOT, WORK, Process

sys.path.append(str(ROOT / "bench/diagnosis"))

import commands  # noqa: E402
from cases import CASES  # noqa: E402

GUIDE = (ROOT / "docs/guide.md").read_text()
COMMANDS = dict(re.findall(r"^\| (.+?) \| `.*` \| `(rankrun .*)` \|$", GUIDE, re.MULTILINE))
CASE_OF = {
    "Plain DDP": "ddp",
    "Trainer": "trainer",
    "Lightning": "lightning",
    "accelerate": "accelerate",
    "`mp.spawn`": "spawn",
}


def type_into_shell(lines, framework):
    case = CASES[f"{CASE_OF[framework]}-healthy"]
    for folder in ("checkpoints", "out"):
        (WORK / folder).mkdir()
        (WORK / folder).chmod(0o777)
    env = commands.environment(case, WORK)
    env["PATH"] = f"{RANKRUN.parent}:{env['PATH']}"
    job = f"{commands.JOBS / case.setup.script} --ranks=2 --timeout=300"
    return Process("bash", "-ec", lines.replace("train.py", job), env=env)


@pytest.mark.parametrize("framework", sorted(COMMANDS.keys() - {"DeepSpeed"}))
def test_each_frameworks_line_trains_without_a_word(framework):
    job = type_into_shell(COMMANDS[framework], framework)
    assert job.code == 0 and "rankrun:" not in job.err and list(WORK.glob("checkpoints/*"))


def test_the_night_and_the_morning():
    job = type_into_shell("".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)), "Plain DDP")
    assert job.code == 0 and "train_ddp.py" in job.out and list(WORK.glob("state/**/report.html"))
