"""Deaths on simulated GPUs, to be explained live and from the log of a run without rankrun."""

from dataclasses import replace
from typing import Any

import cases
from cases import Case, Cause
from nccl_cases import setup_of

# Showing one of these in place of the cause is wrong, unless the cause lists it.
CUDA = r"CUDA error|SIGABRT"
CODE, DATA, RESOURCES, NODE = ("code",), ("data", "code"), ("resources",), ("node",)
TOKEN = Cause(r"(?s)srcIndex < srcSelectDimSize.*out of range", CUDA, classes=DATA)
LABEL = Cause(r"(?s)t < n_classes.*label", CUDA, classes=DATA)
ASSERTED = Cause(r"width % 8 == 0", CUDA, classes=DATA)
ACCESS = Cause(r"illegal memory access", classes=CODE)
MISALIGNED = Cause(r"misaligned address", classes=CODE)
MATMUL = Cause(r"illegal memory access|earlier fault", classes=CODE)
FULL = Cause(r"out of memory: it asked for 2\.0 GiB", classes=RESOURCES)
SHARED = Cause(r"set_device", "Duplicate GPU|NCCL error", r"ranks 0-2 .*GPU 0", CODE)
TOO_FEW = Cause(r"--nproc-per-node", CUDA, r"3 ranks.* 2 GPUs", CODE)
GLOBAL_RANK = Cause(r"LOCAL_RANK", CUDA, classes=CODE)
NO_GPU = Cause(r"sees no GPU", "No CUDA GPUs|driver", classes=(*CODE, *NODE))
FORKED = Cause(r"forked.*cannot use CUDA", "re-initialize", classes=CODE)
TWO_DEVICES = Cause(r"on the same device", classes=CODE)
UNUSED = Cause(r"(?s)got no gradient.*find_unused_parameters", "reduction", classes=CODE)
FILES = Cause(r"ulimit -n", "Too many open", classes=RESOURCES)
HEAP = Cause(r"double free", "SIGABRT", classes=CODE)
TORN = Cause(r"it loads is damaged", "PytorchStreamReader|Errno 22", classes=DATA)
ABSENT = Cause(r"\bhung\b")


def _hardware(error: str, gpu: int, xid: int) -> Cause:
    return Cause(error, CUDA, rf"(?s)GPU {gpu} \(GPU-[0-9a-f-]+\) of \S.*Xid {xid}\b", NODE)


def _dies(way: str, bug: str, rank: int | None, cause: Cause, more: str = "", **rest: Any) -> Case:
    name = bug.partition("@")[0].replace("_", "-") or rest.pop("name")
    title = f"dies-{name}" + "-in-worker" * bug.endswith("@sample") + "-nodes" * ("nodes" in rest)
    title += "-destroy" * ("destroy" in more)
    rest.setdefault("ranks", 4 if way == "mesh" else 2)
    rest.setdefault("timeout", 20)
    return Case(setup_of(way), title, bug, rank, cause, options=f"--way={way} {more}", **rest)


WORKERS, DESTROY = "--workers=1", "--destroy"
TWO_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1"}
ECC = "uncorrectable ECC"
DEATHS = [
    _dies("ddp", "token_too_large@step", 1, TOKEN, ranks=3),
    _dies("ddp", "token_too_large_unseen@step", 0, TOKEN),
    _dies("ddp", "label_too_large@log", 3, LABEL, nodes=2),
    _dies("ddp", "own_kernel_asserts@forward", 1, ASSERTED),
    _dies("ddp", "stray_pointer@step", 0, ACCESS),
    _dies("ddp", "stray_pointer_before_matmul@step", 1, MATMUL),
    _dies("ddp", "bad_memory@step", 1, _hardware(ECC, 1, 48)),
    _dies("ddp", "bad_memory_unseen@step", 2, _hardware(ECC, 0, 48), nodes=2),
    _dies("ddp", "off_the_bus@step", 1, replace(_hardware("launch failure", 1, 79), classes=())),
    _dies("ddp", "keeps_activations@step", 1, FULL),
    _dies("ddp", "keeps_activations@step", 0, FULL, DESTROY),
    _dies("ddp", "first_gpu_for_all@start", None, SHARED, ranks=3),
    _dies("ddp", "", 2, TOO_FEW, name="too-few-gpus", ranks=3, env=TWO_GPUS),
    _dies("ddp", "gpu_by_global_rank@start", None, GLOBAL_RANK, nodes=2, env=TWO_GPUS),
    _dies("ddp", "", None, NO_GPU, name="no-gpu", env={"CUDA_VISIBLE_DEVICES": "9"}),
    _dies("ddp", "gpu_in_worker@sample", 1, FORKED, WORKERS),
    _dies("ddp", "spare_head@model", None, UNUSED),
    _dies("ddp", "missing_file@sample", 0, cases.FILE, WORKERS),
    _dies("ddp", "killed@sample", 1, cases.KILL, WORKERS),
    _dies("ddp", "killed@step", 3, cases.KILL, nodes=2),
    _dies("ddp", "missing_key@step", 2, cases.KEY, DESTROY, nodes=2),
    _dies("ddp", "frees_twice@step", 1, HEAP),
    _dies("ddp", "deadlock@step", 1, ABSENT, ranks=3, timeout=10),
    _dies("fsdp2", "token_too_large@forward", 1, TOKEN),
    _dies("fsdp2", "odd_pointer@step", 0, MISALIGNED),
    _dies("fsdp2", "bad_link@step", 1, _hardware("NVLink", 1, 74)),
    _dies("fsdp2", "keeps_activations@forward", 3, FULL, nodes=2),
    _dies("fsdp2", "null_pointer@step", 1, cases.SEGFAULT),
    _dies("fsdp2", "loads_half_a_save@start", 1, TORN),
    _dies("mesh", "bad_memory@forward", 2, _hardware(ECC, 2, 48)),
    _dies("mesh", "empty_mean@log", 3, cases.ZERO),
    _dies("pipeline", "stray_pointer@step", 1, ACCESS, ranks=3),
    _dies("pipeline", "leaves_files_open@step", 0, FILES),
    _dies("pipeline", "null_pointer@sample", 1, cases.SEGFAULT, WORKERS),
    _dies("trainer", "label_too_large@forward", 1, LABEL),
    _dies("trainer", "bad_memory_unseen@forward", 0, _hardware(ECC, 0, 48)),
    _dies("trainer", "keeps_activations@forward", None, FULL),
    _dies("trainer", "stays_on_the_cpu@forward", None, TWO_DEVICES),
    _dies("trainer", "killed@forward", 1, cases.KILL),
    _dies("lightning", "token_too_large@step", 1, TOKEN),
    _dies("lightning", "token_too_large_unseen@step", 1, TOKEN),
    _dies("lightning", "bad_memory@step", 0, _hardware(ECC, 0, 48)),
    _dies("lightning", "stray_pointer@forward", 1, ACCESS),
    _dies("lightning", "keeps_activations@step", 1, FULL),
    _dies("lightning", "killed@step", 1, cases.KILL),
]

CASES = {case.name: case for case in DEATHS}
