"""--preload: a warm rank is as much its own process as a cold one."""

import json
import os
import signal

import pytest
from gpus import gpu_device_files
from harness import (
    EXAMPLES,
    PYTHON,
    WORK,
    leftovers,
    lines_of,
    parent_of,
    processes,
    report,
    run,
    script,
    start,
    status,
    survivors,
    touch,
    until,
)

DESCRIBE = """
    import json, random, resource, slow
    names = sorted(name for name in os.environ if "FILE" not in name and "JOURNAL" not in name)
    mark(sys.argv[1], json.dumps({
        "same": [RANK, __name__, __file__, sys.argv, sys.path, __spec__ and __spec__.name, names,
                 os.environ["WORLD_SIZE"], os.getsid(0) == os.getpid(),
                 resource.getrlimit(resource.RLIMIT_NOFILE), len(os.listdir("/proc/self/fd")),
                 list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
                 sys.orig_argv, type(__loader__).__name__, sorted(globals()),
                 sys.modules["__main__"].__dict__ is globals()],
        "own": [random.random(), os.getppid()]}))
    print("out", RANK); print("err", RANK, file=sys.stderr)
"""


def module(source=""):
    (WORK / "slow.py").write_text(
        f"import os, random\nwith open('imports', 'a') as f: f.write('x')\n{source}\n"
    )
    return "--preload=slow"


@pytest.mark.parametrize("how", [["job.py"], ["-m", "job"], ["--run-path", "job.py"]])
def test_a_warm_rank_sees_what_a_cold_one_does(how):
    script(DESCRIBE, "job.py")
    runs = []
    for flags in ([], [module()]):
        module()
        job = run("--nproc=2", "--tee=3", *flags, *how, "seen", "${local_rank}")
        rows = sorted(map(json.loads, lines_of("seen")), key=lambda row: row["same"][0])
        runs.append(
            (
                [row["same"] for row in rows],
                sorted(job.out.splitlines()),
                sorted(job.err.splitlines()),
            )
        )
        assert all(a != b for a, b in zip(rows[0]["own"], rows[1]["own"], strict=True))
        os.unlink("seen")
    assert runs[0] == runs[1] and lines_of("imports") == ["xxx"]


def test_failures_budgets_and_cleanup_are_each_ranks_own():
    job = script("""
        import _posixshmem
        os.posix_fallocate(_posixshmem.shm_open(f"/leak{RANK}", os.O_CREAT | os.O_RDWR), 0, MIB)
        daemon()
        if RANK == 1 and ATTEMPT == 0:
            raise ValueError("a bad batch")
        if RANK == 1:
            os.posix_fallocate(_posixshmem.shm_open("/big", os.O_CREAT | os.O_RDWR), 0, 200 * MIB)
        idle()
    """)
    err = run(
        module(),
        "--nproc=2",
        "--max-restarts=1",
        "--max-rss=100M",
        "--report=report.json",
        job,
        expect=137,
    ).err
    assert err.count("ValueError: a bad batch") >= 2 and "warm_start" not in err
    assert [(one["cause"]["kind"], one["cause"]["rank"]) for one in report()["history"]] == [
        ("exit", 1),
        ("rss_budget", 1),
    ]
    assert lines_of("imports") == ["x"] and not survivors() and not leftovers()


@pytest.mark.parametrize("victim", ["launcher", "keeper", "image"])
def test_nothing_outlives_a_kill(victim):
    flags = [module("open('image', 'w').write(str(os.getpid()))"), "--nproc=2", "--max-restarts=1"]
    job = start(*flags, script("if ATTEMPT == 0: family(); idle()"))
    rank, _ = job.marked("ready.0", "ready.1")
    os.kill(
        {"launcher": job.pid, "keeper": parent_of(rank), "image": int(lines_of("image")[0])}[
            victim
        ],
        signal.SIGKILL,
    )
    if victim == "image":
        os.kill(rank, signal.SIGKILL)
    assert job.code == (-9 if victim == "launcher" else 0)
    assert ("so ranks start cold" in job.err) == (victim == "image")
    until(lambda: not survivors())


@pytest.mark.parametrize(
    "source, reason",
    [
        (
            "import _thread, time; _thread.start_new_thread(time.sleep, (99,))",
            "started a thread",
        ),
        (
            "import subprocess; os.environ.get('RANK') or subprocess.Popen(['sleep', '99'])",
            "started a process",
        ),
        ("held = open('/dev/nvidia0')", "initialised CUDA"),
        ("os.environ['RANK']", "failed (KeyError"),
    ],
)
def test_a_module_that_cannot_be_forked_means_a_cold_start(source, reason):
    gpu_device_files()
    err = run(module(source), "--nproc=2", script("import slow")).err
    assert f"importing slow {reason}" in err and "so ranks start cold" in err
    assert "Warning" not in err
    assert lines_of("imports") == ["xxx"] and not survivors()


def test_what_an_import_starts_before_it_crashes_is_ended():
    crashes = "if 'RANK' not in os.environ: os.system('sleep 999 &'); os.abort()"
    assert "died while importing" in run(module(crashes), script("import slow")).err
    until(lambda: not survivors())


def test_a_missing_module_is_refused_and_a_slow_one_can_be_interrupted():
    assert "No module named 'troch'" in run("--preload=troch", script("ready()"), expect=125).err
    assert "--preload runs a Python" in run("--preload=os", "--no-python", "true", expect=2).err
    job = start(module("import time; time.sleep(999)"), script("ready()"))
    job.until(lambda: lines_of("imports"))
    job.signal(signal.SIGINT)
    assert job.code == 130 and not lines_of("ready.0") and not survivors()


def test_torch_trains_restarts_and_spawns_loaders():
    flags = ["--preload=torch", "--nproc=2", "--max-restarts=1"]
    job = run(
        *flags,
        EXAMPLES / "ddp_train.py",
        "--checkpoint=model.pt",
        "--epochs=3",
        "--crash-in-epoch=1",
    )
    assert "resuming at epoch 1" in job.out and "cold" not in job.err and "  left " not in job.err
    spawns = script("""
        import numpy, torch
        class Squares:
            def __len__(self): return 4
            def __getitem__(self, index): return index * index
        if __name__ == "__main__":
            how = {"num_workers": 1, "multiprocessing_context": "spawn"} if RANK else {}
            total = next(iter(torch.utils.data.DataLoader(Squares(), 4, **how))).sum()
            mark("seen", f"{total} {torch.rand(1).item()} {numpy.random.rand()}")
    """)
    assert "rankrun:" not in run("--preload=torch,numpy.random", "--nproc=2", spawns).err
    first, second = map(str.split, lines_of("seen"))
    assert first[0] == second[0] == "14" and first[1] != second[1] and first[2] != second[2]
    assert not leftovers() and not survivors()


def test_the_flag_may_be_repeated():
    job = script("print('wave' in sys.modules, 'netrc' in sys.modules)")
    assert run("--preload=wave", "--preload=netrc", job).out == "True True\n"


def test_with_auto_the_first_attempt_is_a_plain_python():
    assert run("--preload=auto", script("print(sys._getframe().f_back)")).out == "None\n"


# With auto, "accelerate" is a small stand-in in a site-packages of its own.
AUTO = """
    warm = [name for name in ("torch", "accelerate", "other") if name in sys.modules]
    import torch
    {before}
    import accelerate, other
    mark("warm", warm); mark("got", repr(accelerate.VALUE))
    if ATTEMPT and warm: {when_warm}
    torch.ones(1, requires_grad=True).sum().backward()
    ATTEMPT or (wait_for("go"), sys.exit(1))
"""


def restarted(library="VALUE = 1", before="", when_warm="pass", between=lambda: None):
    packages = WORK / "site-packages"
    packages.mkdir()
    (packages / "other.py").write_text("")
    # The preloading Python imports it twice: to try it, and to keep it.
    (packages / "accelerate.py").write_text(
        f"import os, threading, time, torch\nopen('imported', 'a').write('x\\n')\n{library}\n"
    )
    source = script(AUTO.format(before=before, when_warm=when_warm), "job.py")
    flags = ["--preload=auto", "--max-restarts=1", "--report=report.json"]
    job = start(*flags, source, env={"PYTHONPATH": packages})
    job.until(lambda: "--preload auto: " in job.err or len(lines_of("imported")) == 3)
    job.until(lambda: all(state != "R" for state in processes().values()))
    between()
    touch("go")
    assert job.code == 0 and not survivors()
    return job


def test_auto_has_the_listed_libraries_ready_and_no_others():
    job = restarted(before="os.environ['MY_SEED'] = '1'")
    assert lines_of("warm")[1] == "['torch', 'accelerate']" and "cold" not in job.err


@pytest.mark.parametrize(
    "library, before, why",
    [
        ("VALUE = os.getenv('RANK')", "", "reads RANK"),
        ("VALUE = os.getenv('CACHE')", "os.environ['CACHE'] = 'here'", "script sets CACHE"),
        ("VALUE = 1", "os.environ['OMP_PROC_BIND'] = 'true'", "script sets OMP_PROC_BIND"),
        ("VALUE = torch.ones(1).dtype", "torch.set_default_dtype(torch.float64)", "default dtype"),
        ("VALUE = torch.rand(1).item()", "torch.manual_seed(1)", "global random generator"),
        (
            "VALUE = torch.nn.ReLU.__name__",
            "torch.nn.ReLU = type('Mine', (), {})",
            "patched torch.nn",
        ),
        ("file = open('job.py', 'rb'); VALUE = file.read(3)", "", "whose position"),
        (
            "VALUE = threading.Thread(None, time.sleep, 'pump', [999], daemon=True).start()",
            "",
            "pump",
        ),
        (
            "VALUE = 1",
            "os.makedirs('v', exist_ok=True); open('v/accelerate.py', 'w').write('VALUE = 2')"
            "; sys.path.insert(0, 'v')",
            "from another file",
        ),
        (
            "try: from ranklib import MIB as VALUE\nexcept ImportError: VALUE = 0",
            "",
            "would not find ranklib",
        ),
    ],
)
def test_auto_leaves_cold_what_would_come_out_differently(library, before, why):
    job = restarted(library, before)
    assert why in job.err and "accelerate" not in lines_of("warm")[1]
    assert lines_of("got")[0] == lines_of("got")[1]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a rank needs CPUs to give up")
def test_auto_does_not_size_threads_for_cpus_that_the_rank_gives_up():
    job = restarted(before="os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])")
    assert "other CPUs" in job.err and lines_of("warm") == ["[]", "[]"]


def test_after_an_upgrade_ranks_start_cold():
    job = restarted(between=lambda: (WORK / "site-packages/accelerate.py").write_text("VALUE = 2"))
    assert lines_of("got") == ["1", "2"] and "accelerate.py' has changed" in job.err


def test_a_warm_attempt_that_dies_before_it_trains_is_tried_cold_and_spends_no_restart():
    job = restarted(when_warm="sys.exit(7)")
    assert lines_of("warm") == ["[]", "['torch', 'accelerate']", "[]"]
    assert "spends no restart" in job.err and report()["restarts"] == 1


def test_after_an_edit_one_restart_is_cold_and_the_next_is_warm_again():
    source = """
        mark("warm", "torch" in sys.modules)
        import torch
        torch.ones(1, requires_grad=True).sum().backward()
        mark("trained"); idle()
    """
    job = start("--preload=auto", script(source, "job.py"))
    for attempt in 1, 2:
        job.until(lambda n=attempt: len(lines_of("trained")) == n)
        job.until(
            lambda: (
                all(state != "R" for state in processes().values()) and status()["restarts_warm"]
            )
        )
        if attempt == 1:
            script(source + "    # edited", "job.py")
        run("restart", "--now")
    job.until(lambda: len(lines_of("warm")) == 3)
    assert lines_of("warm") == ["False", "False", "True"]


STARTS_RANKS = """
    role = os.environ.get("LOCAL_RANK", "command")
    mark(f"warm.{role}", "torch" in sys.modules)
    if role == "command":
        command = [sys.executable, "-u", sys.argv[1]]
        ranks = [
            subprocess.Popen(command, env=os.environ | {"LOCAL_RANK": str(rank)} | more, stdout=-1)
            for rank, more in enumerate([{}, {}, {"MKL_NUM_THREADS": "1"}])
        ]
        def is_own(rank): return rank.stdout.read() == b"%d %d\\n" % (rank.pid, os.getpid())
        mark("heard", [(is_own(rank), rank.wait()) for rank in ranks])
        try: os.wait()
        except ChildProcessError: mark("no other child")
        sys.exit(len(open("heard").readlines()) == 1)
    print(os.getpid(), os.getppid())
    import torch
    torch.ones(1, requires_grad=True).sum().backward()
    wait_for("go"); sys.exit(int(role))
"""


def test_under_exec_the_ranks_that_a_command_starts_are_warm_and_its_own_children():
    launcher, rank = script(STARTS_RANKS), script(STARTS_RANKS)
    job = start("exec", "--preload=auto", "--max-restarts=1", "--", PYTHON, launcher, rank)
    job.until(lambda: lines_of("warm.0") and status()["restarts_warm"])
    touch("go")
    assert job.code == 0 and not survivors() and len(lines_of("no other child")) == 2
    assert lines_of("heard") == ["[(True, 0), (True, 1), (True, 2)]"] * 2
    warm = [lines_of(f"warm.{role}")[1] for role in ("command", 0, 1, 2)]
    assert warm == ["False", "True", "True", "False"]
