"""What users run on their own GPUs first: every case of scripts/gpu-check, and the demo."""

import sys

import pytest
from gpus import CUDA_PYTHONS, cards, with_cuda
from harness import BUILD, ROOT, WORK, Process, leftovers, survivors

sys.path.append(str(ROOT / "gpucheck"))

from on_hardware import CHECKS  # noqa: E402

OF_NCCL = ["gpucheck", "nccl_step", "nccl_timeout", "nccl_deadlock"]


@pytest.mark.parametrize(
    ("check", "torch", "count"),
    [
        *((check.__name__, "2.10", 2) for check in CHECKS),
        *((name, "2.10", 1) for name in OF_NCCL),
        *((name, "2.1", 2) for name in OF_NCCL),
    ],
)
def test_a_check_passes(check, torch, count):
    mib = 1024 if check == "gpucheck" else 8192  # which fills a GPU, and so the tests' RAM
    env = {**with_cuda(*cards(count, mib), torch=torch), "RANKRUN_BUILD_DIR": BUILD}
    job = Process(ROOT / "scripts/gpu-check", check, env=env)
    assert job.code == 0 and job.out.startswith(f"pass  {check}: ")
    assert ": 0 made" not in job.out and not survivors() and not leftovers()


@pytest.mark.parametrize(("count", "where"), [(0, "cpu over gloo"), (1, "nccl"), (4, "nccl")])
def test_the_demo_uses_the_gpus_that_there_are(count, where):
    """On a copy of its scripts that neither installs nor builds."""
    (WORK / "scripts").mkdir()
    (WORK / "examples").symlink_to(ROOT / "examples")
    (WORK / "scripts/build").symlink_to("/bin/true")
    (WORK / "scripts/demo").write_text((ROOT / "scripts/demo").read_text())
    common = (ROOT / "scripts/common.sh").read_text()
    (WORK / "scripts/common.sh").write_text(common + "install_build_tools() { :; }\n")
    env = {**with_cuda(*cards(count)), "RANKRUN_BUILD_DIR": BUILD, "PYTHON_EXEC": None}
    env["PATH"] = f"{CUDA_PYTHONS['2.10'].parent}:/usr/bin:/bin"
    demo = Process("bash", WORK / "scripts/demo", env=env)
    assert (
        demo.code == 0 and demo.out.count(f"{where}\n") == 2 and "resuming at epoch 3" in demo.out
    )
    assert f"rankrun: rank {0 if count == 1 else 1} " in demo.err
