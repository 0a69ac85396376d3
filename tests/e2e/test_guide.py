"""Runs the commands of docs/guide.md."""

import re
import sys

import pytest
from harness import RANKRUN, ROOT, WORK, Process, lines_of, script

sys.path.append(str(ROOT / "bench/diagnosis"))

import commands  # noqa: E402
from cases import CASES  # noqa: E402

GUIDE = (ROOT / "docs/guide.md").read_text()
COMMANDS = dict(re.findall(r"^\| (.+?) \| `.*` \| `(rankrun .*)` \|$", GUIDE, re.MULTILINE))
HYDRA, NIGHT, MORNING = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
CASE_OF = {
    "Plain DDP": "ddp",
    "Trainer": "trainer",
    "Lightning": "lightning",
    "accelerate": "accelerate",
    "`mp.spawn`": "spawn",
}


def type_into_shell(lines, framework, job=None):
    case = CASES[f"{CASE_OF[framework]}-healthy"]
    for folder in ("checkpoints", "out"):
        (WORK / folder).mkdir()
        (WORK / folder).chmod(0o777)
    env = commands.environment(case, WORK)
    env["PATH"] = f"{RANKRUN.parent}:{env['PATH']}"
    job = job or f"{commands.JOBS / case.setup.script} --ranks=2 --timeout=300"
    return Process("bash", "-ec", lines.replace("train.py", str(job)), env=env)


@pytest.mark.parametrize("framework", sorted(COMMANDS.keys() - {"DeepSpeed"}))
def test_each_frameworks_line_trains_without_a_word(framework):
    job = type_into_shell(COMMANDS[framework], framework)
    assert job.code == 0 and "rankrun:" not in job.err and list(WORK.glob("checkpoints/*"))


def test_the_night_and_the_morning():
    job = type_into_shell(NIGHT + MORNING, "Plain DDP")
    assert job.code == 0 and "train_ddp.py" in job.out and list(WORK.glob("state/**/report.html"))


def test_hydra_gets_its_overrides_and_the_same_folder_after_a_restart():
    source = """
        import hydra
        @hydra.main(version_base=None)
        def main(settings):
            folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
            attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
            mark("seen." + attempt, f"{settings.lr} {folder}")
            if attempt == "0": raise ValueError("a bad batch")
        main()
    """
    job = type_into_shell(HYDRA, "Plain DDP", script(source))
    assert job.code == 0 and "ValueError: a bad batch" in job.err.split("rankrun: ", 1)[1]
    assert {*lines_of("seen.0"), *lines_of("seen.1")} == {f"0.1 {WORK}/out"}
