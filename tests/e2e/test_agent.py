"""The agent in the job's Pythons: loader workers, full disks, stuck exits and repeats."""

import os
import signal
import socket

import pytest
from harness import (
    OLD_PYTHON,
    PYTHON,
    ROOT,
    WORK,
    lines_of,
    report,
    run,
    run_folders,
    script,
    start,
    survivors,
)
from sandbox import mount_tmpfs

LOADER = """
    import torch
    class Clips(torch.utils.data.Dataset):
        def __len__(self): return 8
        def __getitem__(self, index):
            if index == 3:
                {}
            return index
    if __name__ == "__main__":
        for batch in torch.utils.data.DataLoader(
            Clips(), num_workers=2, multiprocessing_context=sys.argv[1]
        ):
            pass
"""


def block_of(job):
    return job.err[job.err.rindex("rankrun: ") :]


@pytest.mark.parametrize("version", ["3.8", "3.14"])
def test_the_oldest_and_newest_pythons_have_it(version):
    source = """
        assert "torch" not in sys.modules and "PYTHONPATH" not in os.environ
        ready(); wait_for("go")
        raise KeyError("label")
    """
    job = start(script(source), env={"PYTHON_EXEC": ROOT / f".deps/python{version}/bin/python"})
    job.marked("ready.0")
    assert 'wait_for("go")' in run("stacks", "--no-py-spy").out
    (WORK / "go").write_text("\n")
    assert job.code == 1 and block_of(job).endswith("KeyError: 'label'\n")


@pytest.mark.parametrize("environment", ["python3.8", "old-torch", "test", "python3.14"])
def test_many_signals_at_once_have_room_on_the_signal_stack(environment):
    """The kernel stacks a frame for each. Where a process has used AMX, two fill 16 KiB."""
    source = """
        numbers, handled = range(signal.SIGRTMIN, signal.SIGRTMIN + 16), []
        for number in numbers: signal.signal(number, lambda *_: handled.append(1))
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        for number in numbers: signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
        print(len(handled))
    """
    python = ROOT / ".deps" / environment / "bin/python"
    assert run(script(source), env={"PYTHON_EXEC": python}).out == "16\n"


def test_a_crash_is_told_to_the_jobs_own_faulthandler_and_to_rankrun():
    source = """
        import ctypes, faulthandler
        assert not faulthandler.is_enabled(); faulthandler.enable(open("own", "w"))
        def native(): ctypes.string_at(0)
        native()
    """
    assert "in native" in block_of(run(script(source), expect=139))
    assert "in native" in (WORK / "own").read_text()


def test_a_stack_overflow_shows_its_line():
    source = """
        sys.setrecursionlimit(10**9)
        def deeper(): list(map(lambda _: deeper(), [0]))
        deeper()
    """
    job = run(script(source), env={"PYTHON_EXEC": OLD_PYTHON}, expect=139)
    assert "in deeper" in block_of(job)


@pytest.mark.parametrize("flags", [[], ["--no-journal"], ["--no-python-hook"]])
def test_a_python_that_the_job_starts_has_it_too(flags):
    probe = "import os; print(len(os.listdir('/proc/self/task')) == 2)"
    source = f"subprocess.run([sys.executable, '-c', {probe!r}], env=dict(os.environ))"
    assert run(*flags, script(source)).out == f"{flags != ['--no-python-hook']}\n"


def test_a_large_environment_does_not_lose_it():
    variables = {f"SERVICE_{number}_PORT": 80 for number in range(5000)}
    path = ":".join(f"/modules/{number}/lib" for number in range(3000))
    probe = "import os; print(len(os.listdir('/proc/self/task')) == 2, os.environ['PYTHONPATH'])"
    source = script(f"subprocess.run([sys.executable, '-c', {probe!r}])")
    assert run(source, env={**variables, "PYTHONPATH": path}).out == f"True {path}\n"


def test_files_of_the_users_that_shadow_modules_are_not_run():
    for name in ("resource", "select", "ctypes", "fcntl"):
        (WORK / f"{name}.py").write_text("open('shadowed', 'w').write(__name__)")
    (WORK / "job.py").write_text(
        "import time\nheld = []\nwhile True: held.append(b'x' * 2**20); time.sleep(0.03)"
    )
    assert "grows    held, a list" in run("--max-rss=200M", "job.py", expect=137).err
    assert not lines_of("shadowed")


def test_a_helper_that_fails_is_no_rank_and_no_cause():
    source = """
        subprocess.run([sys.executable, "-c", "raise KeyError('helper')"])
        os._exit(3)
    """
    assert "KeyError" not in block_of(run(script(source), expect=3))


@pytest.mark.parametrize(
    ("python", "method"),
    [(PYTHON, "fork"), (PYTHON, "spawn"), (PYTHON, "forkserver"), (OLD_PYTHON, "fork")],
)
def test_a_loader_worker_that_crashes_shows_its_line(python, method):
    source = LOADER.format("import ctypes; ctypes.string_at(0)  # the fault")
    job = run(script(source), method, env={"PYTHON_EXEC": python}, expect=1)
    assert "Unexpected segmentation fault encountered in worker" in job.err  # PyTorch's own
    worker = next(line for line in block_of(job).splitlines() if line.startswith("  worker"))
    assert "loader worker 1" in worker and "in __getitem__" in worker and "# the fault" in worker


@pytest.mark.parametrize("python", [PYTHON, OLD_PYTHON])
@pytest.mark.parametrize(
    ("fault", "wanted"),
    [("os.kill(os.getpid(), 9)", "was killed by SIGKILL"), ("os._exit(3)", "exited with status 3")],
)
def test_how_a_worker_died_is_told_although_it_is_no_child_of_the_rank(python, fault, wanted):
    source = LOADER.format(f"mark('worker', os.getpid()); {fault}").replace("== 3", "== 0")
    job = run(script(source), "forkserver", env={"PYTHON_EXEC": python}, expect=1)
    assert f"worker   the loader worker with pid {lines_of('worker')[0]} {wanted}" in block_of(job)


def test_a_batch_that_cannot_be_handed_over_is_no_network_error():
    source = """
    import glob, tempfile, torch
    tempfile.tempdir = tempfile.mkdtemp()
    loader = torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)
    next(batches)
    for path in glob.glob(tempfile.tempdir + "/pymp-*/*"): os.unlink(path)
    list(batches)
    """
    assert "  why      a loader worker did not hand over" in block_of(run(script(source), expect=1))


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_stacks_show_the_worker_that_a_rank_waits_for(method):
    job = start(script(LOADER.format("ready(); idle()  # the wait")), method)
    job.marked("ready.0")
    # The other worker may still be starting, or making its first batches.
    alone = "It waits for a loader worker"
    shown = job.until(lambda: alone in (out := run("stacks").out) and "# the wait" in out and out)
    rank, worker = shown.split(alone)
    assert "for batch in" in rank and " frames in torch" in rank and "# the wait" in worker
    assert " frames in " not in run("stacks", "--all").out
    job.signal(signal.SIGTERM)
    assert job.code == 143


def test_a_rank_that_keeps_the_gil_is_said_not_to_answer_and_gets_no_signal():
    source = """
        import ctypes
        ready(); mark("woken", ctypes.PyDLL(None).pause())
    """
    job = start(script(source))
    job.marked("ready.0")
    job.until(lambda: "native code keeps Python's GIL" in run("stacks", "--no-py-spy").out)
    job.signal(signal.SIGTERM)
    assert job.code == 143 and not lines_of("woken")


@pytest.mark.parametrize(
    ("python", "save"),
    [
        (PYTHON, "torch.save([torch.ones(100_000) for _ in range(9)], 'out/model.pt')"),
        (OLD_PYTHON, "torch.save([torch.ones(100_000) for _ in range(9)], 'out/model.pt')"),
        (PYTHON, "with open('out/model.pt', 'wb') as file: file.write(bytes(2 * MIB))"),
    ],
)
def test_a_full_disk_is_named_with_the_file(python, save):
    mount_tmpfs(WORK / "out", "1m")
    source = f"name = 'elsewhere'\n{'import torch' * ('torch' in save)}\n{save}"
    block = block_of(run(script(source), env={"PYTHON_EXEC": python}, expect=1))
    assert f"the file system at {WORK}/out is full (0 B free of 1" in block
    assert f"so {WORK}/out/model.pt could not be written" in block


def test_a_quota_is_named():
    source = "import errno; raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT), 'model.pt')"
    assert "the disk quota on the file system at" in block_of(run(script(source), expect=1))


@pytest.mark.parametrize(
    ("obstacle", "wanted"),
    [
        ("import atexit; atexit.register(lambda: threading.Event().wait())", "an exit handler"),
        ("threading.Thread(target=threading.Event().wait).start()", "a thread that is no daemon"),
    ],
)
def test_a_rank_that_has_raised_and_cannot_exit_has_failed(obstacle, wanted):
    source = f"""
        if RANK == 1:
            {obstacle}
            raise ValueError("loss is not finite")
        idle()
    """
    job = run("--nproc=2", "--shutdown-timeout=3", "--report=report.json", script(source), expect=1)
    assert report()["root_cause"]["rank"] == 1 and not survivors()
    assert wanted in block_of(job) and block_of(job).endswith("ValueError: loss is not finite\n")


def test_an_exit_handler_that_is_at_work_is_spared():
    source = """
        import atexit
        @atexit.register
        def upload():
            while not os.path.exists("go"):
                with open("copy", "wb") as file: file.write(bytes(MIB))
                time.sleep(0.05)
            mark("uploaded")
        raise ValueError
    """
    job = start("--shutdown-timeout=3", script(source))
    job.until(lambda: "has not finished exiting" in job.err)  # by now, three graces are over
    (WORK / "go").touch()
    assert job.code == 1 and lines_of("uploaded") and "exited with status 1" in block_of(job)


def test_an_error_that_repeats_is_printed_in_full_only_first_and_last():
    source = "raise KeyError(f'sample {ATTEMPT}')"
    err = run("--max-restarts=3", "--max-backoff=0", script(source), expect=1).err
    assert err.count("\n  Traceback") == 2
    assert "the same error as attempt 0, 3 times in a row: KeyError: 'sample 2'" in err
    assert "the same error ended the last 4 attempts" in err and "\n  first " not in err


def test_the_verdict_shows_a_first_failure_that_was_another():
    source = "raise KeyError('label') if ATTEMPT == 0 else OSError('torn checkpoint')"
    job = run("--max-restarts=2", "--report=report.json", script(source), expect=1)
    first = next(line for line in block_of(job).splitlines() if line.startswith("  first"))
    assert "in attempt 0, rank 0" in first and first.endswith("KeyError: 'label'")
    assert report()["first_failure"]["traceback"].endswith("KeyError: 'label'")


@pytest.mark.parametrize("debug", ["", "1"])
def test_what_it_swallows_is_printed_only_for_debugging(debug):
    source = """
        class Mute(Exception): __str__ = None
        try: raise Mute
        except Mute: sys.exit(3)
    """
    err = run(script(source), env={"RANKRUN_DEBUG": debug}, expect=3).err
    assert ("rankrun: the agent in pid" in err) == ("TypeError" in err) == bool(debug)
    assert ('File "<rankrun failures>"' in err) == bool(debug)


def test_garbage_on_its_socket_does_no_harm():
    job = start(script("ready(); wait_for('go'); raise KeyError('label')"))
    job.marked("ready.0")
    messages = b'{"kind":"hello","slot":9}\n', b'{"kind":"raised"}\n', b"[" * 9999 + b"\n"
    for text in (*messages, bytes(1 << 20), os.urandom(1 << 20)):
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(str(run_folders()[0] / "agents"))
            link.sendall(b"\x1e" + text)
    (WORK / "go").write_text("\n")
    assert job.code == 1 and block_of(job).endswith("KeyError: 'label'\n")
