"""What a rank has written to stderr before it died, and the faults of ranks that share files."""

import pytest
from harness import BUILD, PYTHON, WORK, report, run, script, start, touch

REPORT = "--report=report.json"
NATIVE_ERROR = """
    import ctypes
    libc = ctypes.CDLL(None)
    def die_of(error):
        text = f"terminate called after throwing an instance of 'Error'\\n  what():  {error}\\n"
        libc.fputs(text.encode(), ctypes.c_void_p.in_dll(libc, "stderr")); os.abort()
"""


def told():
    return "\n".join(f"{one['label']} {one['text']}" for one in report()["root_cause"]["details"])


@pytest.mark.parametrize(
    "way", ["fprintf", "fputs", "cerr", "perror", "write", "writev", "throw", "assert"]
)
def test_native_code_is_heard_however_it_writes(way):
    job = run(REPORT, "--no-python", BUILD / "tests/last_words", way, expect=134)
    assert "the valve is stuck" in job.err.partition("rankrun:")[0]
    assert any(line.startswith("said") and "valve is stuck" in line for line in told().splitlines())


def test_a_native_victim_is_not_blamed_though_it_dies_first():
    source = """
    print("noise " * 400_000, file=sys.stderr)
    if RANK == 0: ready(); die_of("NCCL error: remote process exited")
    wait_for("ready.0")
    wait_until(lambda: not os.path.exists("/proc/" + open("ready.0").read().strip()))
    die_of("CUDA error: uncorrectable ECC error encountered")
    """
    job = run(REPORT, "--nproc=2", script(NATIVE_ERROR + source), expect=134)
    cause = report()["root_cause"]
    assert (cause["rank"], cause["class"], cause["known_as"]) == (1, "node", "ecc_error")
    assert "lost its GPU" in job.err and "others rank 0 failed only" in told()


def test_ranks_that_share_a_stderr_keep_their_own_words():
    rank = """
    if RANK == 0: print("CUDA error: out of memory", file=sys.stderr); ready(); idle()
    wait_for("ready.0"); die_of("std::bad_alloc")
    """
    starter = f"""
        import subprocess
        command = [sys.executable, "{script(NATIVE_ERROR + rank)}"]
        ranks = [subprocess.Popen(command, env={{**os.environ, "LOCAL_RANK": r}}) for r in "01"]
        ranks[1].wait(); sys.exit(1)
    """
    run("exec", REPORT, "python3", script(starter), expect=1)
    assert (report()["root_cause"]["rank"], report()["root_cause"]["known_as"]) == (
        1,
        "host_memory",
    )


def test_glibcs_reason_for_an_abort_is_heard():
    source = """
        import ctypes
        libc = ctypes.CDLL(None); libc.malloc.restype = ctypes.c_void_p
        block = ctypes.c_void_p(libc.malloc(24)); libc.free(block); libc.free(block)
    """
    run(REPORT, script(source), expect=134)
    assert "double free" in report()["root_cause"]["message"]


def test_an_exception_stays_the_cause_if_the_rank_then_crashes():
    run(REPORT, script("import atexit; atexit.register(os.abort); {}['target']"), expect=134)
    assert report()["root_cause"]["message"].endswith("KeyError: 'target'")
    assert "on its way out, it was killed by SIGABRT" in told()


def test_an_error_of_all_ranks_is_told_once():
    source = "ready(); wait_for('ready.0', 'ready.1', 'ready.2'); raise ValueError(f'no {RANK}')"
    job = run(REPORT, "--nproc=3", script(source), expect=1)
    assert told() == "others all 3 ranks failed with this same error"
    assert job.err.partition("rankrun:")[2].count("Traceback") == 1


def test_a_race_for_a_folder_is_told_from_an_old_one():
    source = script("RANK and wait_for('out'); os.mkdir('out'); idle()")
    run(REPORT, "--nproc=2", source, expect=1)
    assert "by another rank in a race" in told() and "exist_ok" in told()
    run(REPORT, "--nproc=2", source, expect=1)
    assert "before this attempt" in told()


@pytest.mark.parametrize("opens_early", [True, False])
def test_a_file_that_workers_share_is_named(opens_early):
    source = f"""
        import pickle, torch
        class Records:
            def __init__(self): self.file = open("records", "rb", 0) if {opens_early} else None
            def __len__(self): return 8
            def __getitem__(self, _):
                return pickle.loads((self.file or open("records", "rb")).read(9))
        list(torch.utils.data.DataLoader(Records(), num_workers=2, multiprocessing_context="fork"))
    """
    (WORK / "records").write_bytes(b"\xff" * 99)
    run(REPORT, script(source), expect=1)
    assert (f"opened {WORK}/records before its 2 workers" in told()) == opens_early


def test_ranks_that_write_one_checkpoint_are_told_at_once():
    source = """
        with open("out/last.pt", "wb") as file:
            ready(); wait_for("ready.0", "ready.1"); file.write(bytes(MIB))
        wait_for("go")
    """
    (WORK / "out").mkdir(mode=0o777)
    (WORK / "out").chmod(0o777)
    job = start("--nproc=2", "--checkpoint-dir=out", script(source))
    job.until(lambda: "ranks 0-1 wrote out/last.pt at the same time" in job.err)
    touch("go")
    assert job.code == 0


def test_a_lock_that_is_older_than_the_ranks_is_named():
    source = """
        import torch.distributed as dist
        from torch.utils.file_baton import FileBaton
        dist.init_process_group("gloo"); FileBaton("lock").wait()
    """
    touch("lock")
    job = start("--nproc=2", "--stall-warning=1", script(source))
    job.until(lambda: f"{WORK}/lock is older than these ranks" in job.err)
    (WORK / "lock").unlink()
    assert job.code == 0


RAISES_IN_A_GROUP = """
    import torch.distributed as dist
    dist.init_process_group("gloo"); dist.barrier()
    try:
        if RANK == 1: raise ValueError("its own")
        dist.barrier()
    {}
"""


@pytest.mark.parametrize(
    ("ending", "wrapper"),
    [
        ("finally: pass", '"$@" || [ $RANK = 0 ] || exec sleep 999; exit 1'),
        ("finally: dist.destroy_process_group(); RANK and idle()", 'exec "$@"'),
        ("except ValueError: import traceback; traceback.print_exc()", 'exec "$@"'),
    ],
    ids=["its wrapper goes on", "its finally is slow", "it exits 0"],
)
def test_an_error_that_does_not_end_its_rank_still_outranks_its_victims(ending, wrapper):
    source = script(RAISES_IN_A_GROUP.format(ending))
    run(REPORT, "--nproc=2", "--no-python", "sh", "-c", wrapper, "sh", PYTHON, source, expect=1)
    cause = report()["root_cause"]
    assert cause["rank"] == 1 and cause["message"].endswith("ValueError: its own")


def test_a_rank_without_descriptors_is_explained_by_its_stderr():
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))
        print("starting", file=sys.stderr); [os.open("/dev/null", 0) for _ in range(50)]
    """
    run(REPORT, script(source), expect=1)
    assert report()["root_cause"]["known_as"] == "open_files"
