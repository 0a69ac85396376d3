"""CUDA's out-of-memory error, in the words of each PyTorch, against the stand-in driver."""

import pytest
from harness import Process, fake_device_files, fake_gpus, report, run, script

GPU = "gpu 8192 0"
OWN = (
    "Including non-PyTorch memory, this process has {own} memory in use. Of the allocated memory "
    "{allocated} is allocated by PyTorch, {pools}and {spare} is reserved by PyTorch but "
    "unallocated. If reserved but unallocated memory is large try setting {variable}."
)
START = "CUDA out of memory. Tried to allocate {asked}. GPU 0 has a total "
FORMS = {
    "2.1": START + "capacty of 8.00 GiB of which {free} is free. " + OWN,
    "2.4": START + "capacity of 8.00 GiB of which {free} is free. " + OWN,
    "without NVML": START
    + "capacity of 8.00 GiB of which {free} is free. "
    + OWN.split("use. ")[1],
    "bracket": "CUDA out of memory. Tried to allocate {asked} (GPU 0; 8.00 GiB total capacity; "
    "{allocated} already allocated; {free} free; {reserved} reserved in total by PyTorch)",
    "cudaMallocAsync": "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
    "Currently allocated     : {allocated}\nRequested               : {asked}\n"
    "Device limit            : 8.00 GiB\nFree (according to CUDA): {free}\n",
}
FORMS["2.14"] = FORMS["2.4"]


def raising(form, asked=500, allocated=7400, spare=100, others=0):
    def size(mib):
        return f"{mib / 1024:.2f} GiB" if mib > 1024 else f"{mib:.2f} MiB"

    own = allocated + spare + 300
    message = FORMS[form].format(
        **{"asked": size(asked), "allocated": size(allocated), "spare": size(spare)},
        **{"own": size(own), "reserved": size(own - 300), "free": size(8192 - own - others)},
        pools="with 24.00 MiB allocated in private pools (e.g., CUDA Graphs), " * (form == "2.14"),
        variable="PYTORCH_ALLOC_CONF" if form == "2.14" else "PYTORCH_CUDA_ALLOC_CONF",
    )
    return f"use_gpu({own}); raise RuntimeError({message!r})"


def explained(source, *facts, ranks=1):
    fake_device_files()
    flags = ["--report=report.json", f"--nproc={ranks}"]
    run(*flags, script(source), env=fake_gpus(GPU, *facts), expect=1)
    return {line["label"]: line["text"] for line in report()["root_cause"]["details"]}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_the_message_is_read(form):
    lines = explained(raising(form))
    assert "asked for 500 MiB; GPU 0 had 392 MiB free of 8.0 GiB" in lines["gpu"]
    assert "never fitted" in lines["why"]
    assert "larger than the whole GPU" in explained(raising(form, asked=900_000))["why"]


@pytest.mark.parametrize("form", FORMS)
def test_an_outsider_is_named(form):
    outsider = Process("sleep", "999").pid
    source = raising(form, allocated=2400, others=5000)
    why = explained(source, f"process 0 {outsider} 5000 compute 0")["why"]
    assert "outside the job" in why and "sleep" in why and str(outsider) in why


def test_an_outsider_that_made_no_difference_is_not_blamed():
    fact = f"process 0 {Process('sleep', '999').pid} 300 graphics 0"
    assert "never fitted" in explained(raising("2.4", asked=2000, others=300), fact)["why"]


def test_the_hosts_pids_are_not_given_names_from_the_container():
    source = raising("2.4", allocated=2400, others=5000)
    why = explained(source, "process 0 4000000 5000 compute 0")["why"]
    assert "cannot be seen from here" in why


def test_the_jobs_other_ranks_are_named():
    source = f"""
        if RANK: use_gpu(2500); ready(); idle()
        wait_for("ready.1", "ready.2"); {raising("2.14", allocated=2400, others=5000)}
    """
    lines = explained(source, ranks=3)
    assert "rank 1 with 2.4 GiB" in lines["why"] and "rank 2 with" in lines["why"]
    assert "set_device" in lines["try"]


@pytest.mark.parametrize(
    "form, variable", [("2.1", "PYTORCH_CUDA_ALLOC_CONF"), ("2.14", "PYTORCH_ALLOC_CONF")]
)
def test_fragmentation_gets_the_variable_of_that_version(form, variable):
    lines = explained(raising(form, allocated=5000, spare=2500))
    assert lines["try"] == f"set {variable}=expandable_segments:True"


def test_a_climb_is_a_leak_but_not_of_tensors_that_have_no_memory():
    source = f"""
        import torch
        outputs, weight = [], torch.ones(1, requires_grad=True)
        for step in range(350):
            weight.sum().backward()
            outputs.append(torch.empty(20 * MIB, dtype=torch.uint8, device="meta"))
            use_gpu(800 + 20 * step); time.sleep(0.05)
        assert not torch.cuda.is_initialized()
        {raising("2.14")}
    """
    lines = explained(source)
    assert lines["why"].startswith("a leak") and "outputs" not in lines.get("grows", "")


def test_an_error_that_was_caught_is_not_the_cause():
    source = f"""
        try: {raising("2.4")}
        except RuntimeError: {{}}["smaller batch"]
    """
    assert "gpu" not in explained(source)
