"""CUDA's out-of-memory error, as PyTorch's own allocators raise it. scripts/gpu-check has more."""

import pytest
from gpus import CUDA_PYTHONS, with_cuda
from harness import Process, report, run, script

BOTH = pytest.mark.parametrize("torch", CUDA_PYTHONS)
TAKE = """
        import torch
        def take(mib): return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
        """
FRAGMENTS = "[take(2400) for _ in range(3)]; held = [take(80) for _ in range(90)][::2]; take(1600)"


def launch(source, *facts, torch="2.10", ranks=1, expect=1, **env):
    env |= with_cuda("gpu 8192 0", *facts, torch=torch)
    run("--report=report.json", f"--nproc={ranks}", script(TAKE + source), env=env, expect=expect)


def explained(*arguments, **options):
    launch(*arguments, **options)
    return {line["label"]: line["text"] for line in report()["root_cause"]["details"]}


@BOTH
@pytest.mark.parametrize("allocator", ["native", "cudaMallocAsync"])
def test_the_figures_are_read(torch, allocator):
    options = {"torch": torch, "PYTORCH_CUDA_ALLOC_CONF": f"backend:{allocator}"}
    lines = explained("held = take(7400); take(500)", **options)
    assert "asked for 500 MiB; GPU 0 had 392 MiB free of 8.0 GiB" in lines["gpu"]
    assert "never fitted" in lines["why"]
    assert "larger than the whole GPU" in explained("take(900_000)", **options)["why"]


@BOTH
def test_an_outsider_is_named(torch):
    outsider = Process("sleep", "999").pid
    fact = f"process 0 {outsider} 5000 compute 0"
    why = explained("held = take(2400); take(500)", fact, torch=torch)["why"]
    assert "outside the job" in why and "sleep" in why and str(outsider) in why


def test_an_outsider_that_made_no_difference_is_not_blamed():
    fact = f"process 0 {Process('sleep', '999').pid} 300 graphics 0"
    assert "never fitted" in explained("held = take(7400); take(2000)", fact)["why"]


def test_the_hosts_pids_are_not_given_names_from_the_container():
    why = explained("held = take(2400); take(500)", "process 0 4000000 5000 compute 0")["why"]
    assert "cannot be seen from here" in why


def test_the_jobs_other_ranks_are_named():
    source = """
        if RANK: held = take(2100); ready(); idle()
        wait_for("ready.1", "ready.2"); held = take(2400); take(500)
    """
    lines = explained(source, ranks=3)
    assert "rank 1 with 2.4 GiB" in lines["why"] and "rank 2 with" in lines["why"]
    assert "set_device" in lines["try"]


@BOTH
def test_the_advice_against_fragmentation_works(torch):
    advice = explained(FRAGMENTS, torch=torch)["try"]
    variable, value = advice.removeprefix("set ").split("=")
    launch(FRAGMENTS, torch=torch, expect=0, **{variable: value})


@BOTH
def test_a_fraction_of_the_jobs_own_is_named(torch):
    source = "torch.cuda.set_per_process_memory_fraction(0.25); held = take(2000); take(500)"
    lines = explained(source, torch=torch)
    assert "had room" in lines["why"] and "set_per_process_memory_fraction" in lines["try"]


def test_a_gpu_without_room_for_a_context():
    outsider = Process("sleep", "999").pid
    why = explained("take(1)", "gpu 8192 1", f"process 0 {outsider} 8000 compute 0")["why"]
    assert "outside the job" in why and str(outsider) in why


def test_a_climb_is_a_leak_but_not_of_tensors_that_have_no_memory():
    source = """
        shapes, weight = [], torch.ones(1, requires_grad=True)
        while True:
            weight.sum().backward(); time.sleep(0.05)
            shapes.append(torch.empty(20 * MIB, dtype=torch.uint8, device="meta"))
            torch.cuda.caching_allocator_alloc(20 * MIB)
    """
    lines = explained(source)
    assert lines["why"].startswith("a leak") and "shapes" not in lines.get("grows", "")


@pytest.mark.parametrize("more", ["take(7000)", "held = take(3000); time.sleep(2); take(4000)"])
def test_one_long_batch_is_not_put_down_to_the_models_size_or_loading(more):
    source = f"""
        model, weight = take(2000), torch.ones(1, requires_grad=True)
        for _ in range(160): weight.sum().backward(); time.sleep(0.05)
        {more}
    """
    lines = explained(source)
    assert "this step needed more than those before" in lines["why"]


def test_a_leak_that_is_over_at_once_is_not_ruled_out():
    source = """
        kept, weight = [], torch.ones(1, requires_grad=True)
        while True: weight.sum().backward(); kept.append(take(200)); time.sleep(0.03)
    """
    assert "leak" in explained(source)["why"]


def test_an_error_that_was_caught_is_not_the_cause():
    source = """
        try: take(9000)
        except RuntimeError: {}["smaller batch"]
    """
    assert "gpu" not in explained(source)
