"""--renew-loaders-at."""

import json

import pytest
from harness import (
    EXAMPLES,
    JOBS,
    OLD_PYTHON,
    PYTHON,
    WORK,
    Process,
    leftovers,
    lines_of,
    report,
    run,
    script,
    start,
    survivors,
    touch,
)

ALWAYS = ["--max-rss=2G", "--renew-loaders-at=1%", "--report=report.json"]
LOADER = """
    import torch
    class Clips({base}):
        def __init__(self): self.cache, self.born = [], os.getpid()
        def __len__(self): return 10**6
        def __iter__(self): return map(self.__getitem__, range(10**6))
        def __getitem__(self, index):
            self.cache.append(hold({mib})); {fetch}
            return {kind}([index, worker_pid()])
    def loader(**options):
        return torch.utils.data.DataLoader(Clips(), None, num_workers=1, **options)
    def until_renewed(batches):
        first = next(batches)[1]
        while next(batches)[1] == first: time.sleep(0.02)
    {main}
"""


def job_of(main, fetch="pass", base="object", mib=2, kind="torch.tensor"):
    return script(LOADER.format(main=main, fetch=fetch, base=base, mib=mib, kind=kind))


@pytest.mark.parametrize("python", [PYTHON, OLD_PYTHON])
def test_batches_are_those_of_a_run_without_it(python):
    renewed = run(*ALWAYS, JOBS / "random_batches.py", env={"PYTHON_EXEC": python})
    assert "alone" not in renewed.err and report()["loader_renewals"] >= 15
    plain = Process(python, JOBS / "random_batches.py", renewed.out)
    assert plain.code == 0 and json.loads(plain.out) == json.loads(renewed.out)


@pytest.mark.parametrize("framework", ["trainer", "lightning", "accelerate"])
def test_a_framework_gets_the_same_batches_and_stays_in_its_budget(framework):
    job = JOBS / "leaking_framework.py"
    flags = ["--max-rss=1200M", "--renew-loaders-at=70%", "--report=report.json"]
    run("exec", *flags, "--", PYTHON, job, framework, "workers", 200)
    assert report()["loader_renewals"] >= 2
    run("exec", "--", PYTHON, job, framework, "nowhere", 200)
    assert lines_of("steps.0")[:200] == lines_of("steps.0")[200:]


@pytest.mark.parametrize("example", ["leak_in_loaders.py", "leak_by_copy_on_write.py"])
def test_the_examples_finish(example):
    job = run("--max-rss=1G", "--renew-loaders-at=80%", "--report=report.json", EXAMPLES / example)
    ending = job.err.split("the job finished")[1]
    assert report()["loader_renewals"] > 0 and "  grows    dataset." in ending


def test_a_worker_waits_for_a_slow_successor_rather_than_go_over_the_budget():
    main = "b = iter(loader(worker_init_fn=lambda _: time.sleep(3))); until_renewed(b)"
    run("--max-rss=1G", "--renew-loaders-at=70%", job_of(main, mib=8))


def test_a_job_is_not_recycled_for_growth_that_renewing_takes_back():
    main = """os.mkdir("out")
    for step, _ in zip(range(1, 601), loader()):
        time.sleep(0.04)
        if step % 100 == 0:
            with open("out/last", "w") as file: file.write("x" * 100000)"""
    flags = ["--max-rss=1G", "--renew-loaders-at=70%", "--recycle-at=90%", "--checkpoint-dir=out"]
    run(*flags, "--report=report.json", job_of(main))
    assert report()["loader_renewals"] > 0 and report()["saves"]["count"] > 3
    assert report()["recycles"] == 0


def test_a_dataset_that_caches_on_disk_is_renewed_and_the_check_adds_nothing_there():
    fetch = "os.path.exists(str(index)) or mark(str(index), worker_pid())"
    run(*ALWAYS, job_of("until_renewed(iter(loader()))", fetch))
    assert all(path.read_text() != "0\n" for path in WORK.iterdir() if path.name.isdigit())


def test_an_early_break_leaves_nothing():
    main = "b = iter(loader()); until_renewed(b); del b; import gc; gc.collect()"
    job = start(*ALWAYS, job_of(main + "; ready(); wait_for('go')"))
    rank, *_ = job.marked("ready.0")
    assert open(f"/proc/{rank}/task/{rank}/children").read() == ""
    touch("go")
    assert job.code == 0 and "Error" not in job.err
    assert report()["cleanup"]["processes"] == 0 and report()["cleanup"]["temp_folders"] == 0
    assert not survivors() and not leftovers()


@pytest.mark.parametrize(
    "fault, seen",
    [
        ("{}['frame']", "Caught KeyError in DataLoader worker process 0"),
        ("os.kill(os.getpid(), 9)", "is killed by signal: Killed"),
        ("__import__('ctypes').string_at(0)", "is killed by signal: Segmentation fault"),
        ("os._exit(3)", "exited unexpectedly with exit code 3"),
    ],
)
def test_a_successors_failure_looks_as_any_workers_does(fault, seen):
    # With low pids, a line number in the traceback could pass for one.
    main = "[os.system(':') for _ in range(200)]"
    main += "; b = iter(loader()); until_renewed(b); mark('fail'); list(b)"
    job = run(*ALWAYS, job_of(main, f"os.path.exists('fail') and {fault}", kind="list"), expect=1)
    assert seen in job.err and not survivors() and not leftovers()
    assert "\n  renewed  " in job.err
    assert ("string_at" in report()["root_cause"]["details"].__repr__()) == ("ctypes" in fault)


@pytest.mark.parametrize(
    "options, why",
    [
        ({"base": "torch.utils.data.IterableDataset"}, "keeps its position"),
        ({"base": "torch.nn.Module"}, "has a state_dict"),
        (
            {"fetch": "import random; self.__dict__.setdefault('by', {'a': random.Random()})"},
            "a random generator is in something that a new worker lacks",
        ),
        ({"fetch": "vars(self).setdefault('ids', {})[index] = 0"}, "kept in dataset.ids"),
        ({"fetch": "open(f'{index}.{worker_pid() > 0}', 'w').close()"}, "writes files"),
        ({"init": "os.mkdir(f'lock')"}, "worker_init_fn failed"),
        ({"fetch": "self.calls = vars(self).get('calls', 0) + 1"}, "kept in dataset.calls"),
        (
            {"fetch": "next(vars(self).setdefault('at', iter(range(10**6))))"},
            "dataset.at has state",
        ),
    ],
)
def test_what_cannot_be_renewed_is_left_alone_and_goes_on(options, why):
    init = options.pop("init", "None")
    main = f"""b = iter(loader(worker_init_fn=lambda _: {init})); seen = [next(b).tolist()]
    while not os.path.exists('go'): seen.append(next(b).tolist()); time.sleep(0.05)
    seen += [next(b).tolist() for _ in range(5)]
    assert seen == [[index, seen[0][1]] for index in range(len(seen))]"""
    job = start(*ALWAYS, job_of(main, **options))
    job.until(lambda: "leaves the loader of Clips alone" in job.err)
    touch("go")
    assert job.code == 0 and why in job.err and report()["loader_renewals"] == 0
    assert not list(WORK.glob("*.False"))


@pytest.mark.parametrize(
    "value, options",
    [
        ("RNG.spawn(1)[0].random()", ""),
        ("len(self.cache)", ""),
        ("once('file', lambda: open(torch.__file__, 'rb', 0)).read(1)[0]", ""),
        ("once(str(os.getpid()), lambda: bool(torch.manual_seed(1))) and torch.rand(1).item()", ""),
        ("once(f'sample {index}', lambda: torch.rand(1).item())", "sampler=[*range(9)] * 10**5"),
    ],
)
def test_a_dataset_with_state_that_is_not_carried_keeps_its_batches(value, options):
    fetch = "known = vars(self); "
    fetch += (
        "once = lambda key, make: known[key] if key in known else known.setdefault(key, make())"
    )
    main = f"""import numpy; RNG = numpy.random.default_rng(5); torch.manual_seed(0)
    for count, (value, _) in enumerate(loader({options}), 1):
        mark(sys.argv[1], value); time.sleep(0.02)
        if count == int(sys.argv[2]) or os.path.exists(sys.argv[1] + ".enough"): break"""
    source = job_of(main, f"{fetch}; index = {value}", kind="tuple")
    job = start(*ALWAYS, source, "watched", 0)
    job.until(lambda: "would make other batches" in job.err)
    made = len(lines_of("watched"))
    job.until(lambda: len(lines_of("watched")) > made + 10)
    touch("watched.enough")
    assert job.code == 0 == Process(PYTHON, source, "plain", len(lines_of("watched"))).code
    assert lines_of("watched") == lines_of("plain")


def test_it_says_when_renewing_would_free_too_little():
    main = "[time.sleep(0.02) for _ in zip(loader(), iter(lambda: os.path.exists('go'), True))]"
    job = start(*ALWAYS, job_of(main, mib=0))
    job.until(lambda: "would free only" in job.err)
    touch("go")
    assert job.code == 0 and report()["loader_renewals"] == 0


def test_renewals_are_in_the_status_and_the_page():
    job = start(
        *ALWAYS,
        "--log-dir=logs",
        job_of("b = iter(loader()); until_renewed(b); ready(); wait_for('go')"),
    )
    job.marked("ready.0")
    job.until(
        lambda: json.loads(run("status", "--json").out)["jobs"][0]["ranks"][0]["loader_renewals"]
    )
    touch("go")
    assert job.code == 0
    run("report", "logs", "--output=page.html")
    assert 'class="renewal"' in (WORK / "page.html").read_text()


@pytest.mark.parametrize(
    "flags, fix",
    [
        (["--renew-loaders-at=100%"], "use 80%"),
        (["--renew-loaders-at=80%", "--no-python-hook"], "leave --no-python-hook out"),
        (["--renew-loaders-at=90%", "--recycle-at=80%", "--max-rss=1G"], "below --recycle-at"),
        (["--checkpoint-dir=out", "--no-journal"], "leave --no-journal out"),
        (["--checkpoint-dir=/etc/passwd"], "is a file"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, fix):
    assert fix in run(*flags, script(""), expect=2).err


def test_a_generator_is_carried_over_from_a_module_that_only_the_worker_imports():
    (WORK / "noise.py").write_text("import random\ngenerator = random.Random(5)\n")
    main = """import random; expected, workers = random.Random(5), set()
    for value, pid in loader():
        assert value == expected.random(); workers.add(pid); time.sleep(0.02)
        if len(workers) == 3: break"""
    fetch = "from noise import generator; index = generator.random()"
    run(*ALWAYS, job_of(main, fetch, kind="tuple"))
