"""How a case is started, in its own folder, with rankrun and without."""

import sys
from pathlib import Path

from cases import Case, Start

JOBS = Path(__file__).resolve().parent / "jobs"
TOOLS = Path(sys.executable).parent
REPORT = "report.json"
CUDA_PYTHON = JOBS.parents[2] / ".deps/cuda/bin/python"


def _script(case: Case) -> list[str]:
    sizes = [f"--ranks={case.ranks}", f"--timeout={case.timeout}"]
    return [str(JOBS / case.setup.script), *sizes, *case.options.split()]


def _on_each_node(case: Case) -> list[str]:
    return [sys.executable, str(JOBS.parent / "each_node.py"), str(case.nodes)] * (case.nodes > 1)


def without_rankrun(case: Case) -> list[str]:
    match case.setup.start:
        case Start.LAUNCHER | Start.TORCHRUN:
            torchrun = (CUDA_PYTHON.parent if case.setup.on_gpus else TOOLS) / "torchrun"
            starter = [*_on_each_node(case), str(torchrun), f"--nproc-per-node={case.ranks}"]
        case Start.SCRIPT:
            starter = [str(CUDA_PYTHON) if case.setup.on_gpus else sys.executable]
        case Start.ACCELERATE:
            # --cpu starts one process unless it has MPI. This starts several, and needs no GPU.
            several = ["--multi_gpu", f"--num_processes={case.ranks}"]
            starter = [str(TOOLS / "accelerate"), "launch", *several]
    return [*starter, *_script(case)]


def with_rankrun(case: Case, rankrun: Path) -> list[str]:
    flags = [f"--report={REPORT}", "--shutdown-timeout=5", *case.flags.split()]
    if case.setup.start is Start.LAUNCHER:
        ranks = f"--nproc-per-node={case.ranks}"
        return [*_on_each_node(case), str(rankrun), *flags, ranks, *_script(case)]
    return [str(rankrun), "exec", *flags, "--", *without_rankrun(case)]


def simulated_gpus(folder: Path, rankrun: Path) -> dict[str, str]:
    (folder / "gpus").mkdir()
    libraries = rankrun.parent / "tests/simgpu"
    return {
        "PYTHON_EXEC": str(CUDA_PYTHON),
        "SIMGPU": str(folder / "gpus"),
        "LD_LIBRARY_PATH": str(libraries),
        "LD_PRELOAD": str(libraries / "libcuda.so.1"),
    }


def environment(case: Case, folder: Path) -> dict[str, str]:
    return {
        "PATH": f"{TOOLS}:/usr/bin:/bin",
        "PYTHON_EXEC": sys.executable,
        "PYTHONDONTWRITEBYTECODE": "1",
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "XDG_STATE_HOME": str(folder / "state"),
        "RANKRUN_STATE_DIR": str(folder),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "BUG": case.bug,
        **case.env,
        **({} if case.rank is None else {"BUG_RANK": str(case.rank)}),
    }
