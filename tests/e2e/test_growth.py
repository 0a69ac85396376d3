"""Naming the variable that leaks. bench/diagnosis has more kinds of leak."""

import json
import re

import pytest
from harness import OLD_PYTHON, PYTHON, ROOT, WORK, lines_of, report, run, script, start

PYTHONS = [PYTHON, *(ROOT / f".deps/python{version}/bin/python" for version in ("3.8", "3.14"))]
BUDGET = ["--max-rss=200M", "--report=report.json"]


def grows_lines(job):
    return re.findall(r"^  grows +(.*)", job.err, re.MULTILINE)


@pytest.mark.parametrize("python", PYTHONS)
def test_the_heavy_container_is_named_and_no_code_or_value_of_the_users_is_touched(python):
    source = """
        def trap(*_): mark("called"); raise RuntimeError
        class Meta(type): __instancecheck__ = __eq__ = __repr__ = trap; __hash__ = type.__hash__
        class Trap(metaclass=Meta):
            __len__ = __iter__ = __repr__ = __sizeof__ = __getattribute__ = __bool__ = trap
            __class__ = __dict__ = property(trap)
        class Shelf(dict):
            __len__ = __iter__ = items = values = __repr__ = __sizeof__ = trap
        class Store:
            def __init__(self):
                self.by_patient = {"Jane " + "Roe": Shelf()}
        store, traps, steps = Store(), [], []
        for step in range(400):
            next(iter(store.by_patient.values()))[f"secret{step}"] = hold(1)
            traps.append(Trap()); steps.append(step); time.sleep(0.03)
    """
    job = run(*BUDGET, script(source, "job.py"), env={"PYTHON_EXEC": python}, expect=137)
    wanted = (
        r"store\.by_patient\[\.\.\.\], a Shelf in Store \(job\.py:12\): \d+ entries, \+\S+ GiB/h"
    )
    assert grows_lines(job) and all(re.fullmatch(wanted, line) for line in grows_lines(job))
    assert "grows" in [line["label"] for line in report()["root_cause"]["details"]]
    assert not lines_of("called") and "secret" not in job.err and "Roe" not in job.err


def test_a_leak_keeps_its_name_whichever_function_is_running():
    source = """
        class Log:
            def __init__(self): self.rows = []
        def train(model):
            while not os.path.exists("named"): model.rows.append(hold(1)); time.sleep(0.03)
            return model
        def evaluate(other):
            while True: other.rows.append(hold(1)); time.sleep(0.03)
        evaluate(train(Log()))
    """
    job = start("--max-rss=400M", script(source))
    job.until(lambda: grows_lines(job))
    (WORK / "named").touch()
    assert job.code == 137 and len(grows_lines(job)) > 1
    assert {line.split(",")[0] for line in grows_lines(job)} == {"model.rows"}


@pytest.mark.parametrize(
    "fetch, collate, flags, name",
    [
        ("kept.append(hold(2))", "0", [], "kept"),
        ("0", "self.seen.append(hold(2))", ["--renew-loaders-at=99%"], "collate_fn.seen"),
    ],
)
def test_a_workers_leak_is_named_while_it_waits_between_batches(fetch, collate, flags, name):
    source = f"""
        import torch
        kept = []
        class Clips:
            def __len__(self): return 10**6
            def __getitem__(self, index): {fetch}
        class Collate:
            def __init__(self): self.seen = []
            def __call__(self, batch): {collate}
        for _ in torch.utils.data.DataLoader(Clips(), num_workers=1, collate_fn=Collate()):
            time.sleep(0.03)
    """
    job = start("--max-rss=900M", *flags, script(source))
    job.until(lambda: grows_lines(job))
    assert grows_lines(job)[0].startswith(f"{name}, a list")


@pytest.mark.parametrize(
    "made, add", [("io.BytesIO()", "write"), ("bytearray()", "extend"), ("array('d')", "frombytes")]
)
def test_a_large_buffer_is_named_although_its_capacity_seldom_changes(made, add):
    source = f"""
        import io
        from array import array
        log = {made}
        for step in range(1000):
            log.{add}(b"x" * MIB); time.sleep(0.03 if step > 650 else 0)
    """
    job = run("--max-rss=800M", script(source), expect=137)
    assert grows_lines(job) and all(line.startswith("log, a") for line in grows_lines(job))


def test_a_small_grower_is_not_blamed_for_native_memory():
    source = """
        import ctypes
        malloc = ctypes.CDLL(None).malloc; malloc.restype = ctypes.c_void_p
        notes = []
        for step in range(400):
            ctypes.memset(malloc(MIB), 1, MIB); notes.append("x" * step); time.sleep(0.03)
    """
    job = run(*BUDGET, script(source), expect=137)
    assert grows_lines(job)[-1].startswith("memory outside") and "notes" not in job.err


def test_filling_a_preallocated_array_is_not_put_down_to_native_code():
    source = """
        import numpy
        replay = numpy.zeros((400, MIB), "u1")
        for row in replay: row[:] = 1; time.sleep(0.03)
    """
    assert "native" not in run(*BUDGET, script(source), expect=137).err


def test_an_inquiry_neither_keeps_variables_alive_nor_copies_a_forks_pages():
    source = """
        import weakref
        class Batch: pass
        index = [str(n) for n in range(1_500_000)]
        def private():
            lines = open("/proc/self/smaps_rollup")
            return sum(int(line.split()[1]) for line in lines if "Private_Dirty" in line)
        def train():
            held, before = [], private()
            for step in range(400):
                batch = Batch(); seen = weakref.ref(batch); time.sleep(0.03); del batch
                mark("kept" if seen() else "extra", (private() - before >> 10) - step)
                held.append(hold(1))
        os.waitpid(child(lambda: orphan(idle)), 0); train()
    """
    job = run("--max-rss=330M", script(source), expect=137)
    assert grows_lines(job)[-1].startswith("held, a list")
    assert not lines_of("kept") and max(map(int, lines_of("extra"))) < 16


@pytest.mark.parametrize("python", [PYTHON, OLD_PYTHON])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_workers_cache_is_named_and_the_advice_is_not_already_so(python, persistent):
    source = f"""
        import torch
        class Clips:
            def __init__(self): self.cache = {{}}
            def __len__(self): return 5000
            def __getitem__(self, index):
                self.cache[index] = torch.ones(MIB // 4); return index
        options = dict(num_workers=2, persistent_workers={persistent})
        for _ in torch.utils.data.DataLoader(Clips(), **options):
            time.sleep(0.03)
    """
    job = run("--max-rss=600M", script(source), env={"PYTHON_EXEC": python}, expect=137)
    assert re.match(r"dataset.cache, a dict in Clips .* in each worker", grows_lines(job)[-1])
    assert ("persistent_workers" in job.err) == persistent and "at one go" not in job.err


@pytest.mark.parametrize("python", [PYTHON, OLD_PYTHON])
@pytest.mark.parametrize(
    "keep, name", [("losses.append(loss)", "losses"), ("total += loss", "total")]
)
def test_graphs_that_are_kept_are_named(python, keep, name):
    source = f"""
        import torch
        weight, losses, total = torch.ones(MIB // 4, requires_grad=True), [], 0
        weight.sum().backward()
        for _ in range(1000):
            loss = weight.exp().mean(); {keep}; time.sleep(0.03)
    """
    job = run("--max-rss=500M", script(source), env={"PYTHON_EXEC": python}, expect=137)
    assert re.match(rf"(probably )?{name}, a .*graph", grows_lines(job)[-1])


def test_a_cache_whose_bound_fits_the_budget_is_no_leak():
    source = """
        import functools
        @functools.lru_cache(maxsize=350)
        def sample(index): return hold(1)
        for step in range(450): sample(step % 350); time.sleep(0.03)
    """
    err = run("--max-rss=400M", script(source)).err
    assert "has reached 8" in err and "leak" not in err and "\n  try " not in err


def test_a_dtensor_weighs_what_this_rank_has_of_it():
    source = """
        import torch, torch.distributed as dist
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=64)
        mesh, shards, plans = init_device_mesh("cpu", [64]), [], []
        while True:
            shards.append(DTensor.from_local(torch.ones(MIB // 4), mesh, [Shard(0)]))
            plans.append(torch.empty(MIB // 4, device="meta")); time.sleep(0.03)
    """
    job = run("--max-rss=550M", script(source), expect=137)
    assert grows_lines(job)[-1].startswith("shards, a list") and "plans" not in job.err


def test_status_and_the_page_name_it_too():
    source = "held = []\nwhile True: held.append(hold(1)); time.sleep(0.05)"
    job = start("--max-rss=300M", "--log-dir=logs", script(source))

    def grows():
        jobs = json.loads(run("status", "--json").out)["jobs"]
        return jobs and jobs[0]["ranks"] and jobs[0]["ranks"][0]["grows"]

    assert job.until(grows).startswith("held, a list")
    assert "held, a list" in run("status").out
    assert job.code == 137
    run("report", "logs", "--output=page.html")
    assert "held, a list" in (WORK / "page.html").read_text()


def test_a_few_large_items_are_named_and_a_full_buffer_is_not():
    source = """
        import collections
        replay = collections.deque(maxlen=4); outputs = []
        for step in range(60):
            replay.append(hold(1)); outputs.append(hold(8)); time.sleep(0.3)
    """
    job = run(*BUDGET, script(source, "job.py"), expect=137)
    assert "grows    outputs, a list (job.py:4)" in job.err.replace(f"{WORK}/", "")
    assert "replay" not in job.err and "outside the Python" not in job.err
