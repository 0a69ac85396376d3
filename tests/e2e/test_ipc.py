"""What the job created is removed, and nothing else is."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from harness import (
    BUILD,
    EXAMPLES,
    JOBS,
    PYTHON,
    RANKRUN,
    TORCHRUN,
    WORK,
    Process,
    leftovers,
    lines_of,
    outsider,
    parent_of,
    report,
    run,
    run_folders,
    script,
    start,
    survivors,
    touch,
    until,
)
from sandbox import mount_tmpfs

IPC = "from ipclib import *\n"
JOURNAL = BUILD / "lib/rankrun/librankrun-journal.so"
STATIC = BUILD / "tests/unjournaled"


def end(job, rank, how):
    if how == "success":
        touch("go")
    elif how == "sigterm":
        job.signal(signal.SIGTERM)
    else:
        victims = {"rank": rank, "keeper": parent_of(rank), "launcher": job.pid}
        os.kill(victims[how], signal.SIGKILL)
    assert (job.code == 0) == (how == "success")
    if how == "launcher":
        until(lambda: not survivors())


@pytest.mark.parametrize("how", ["success", "sigterm", "rank", "keeper", "launcher"])
def test_every_kind_of_object_is_removed_on_every_ending(how):
    source = IPC + "one_of_each(f'r{RANK}'); ready(); wait_for('go')"
    job = start("--nproc=2", "--report=report.json", script(source))
    rank, _ = job.marked("ready.0", "ready.1")
    assert len(leftovers()) == 18
    end(job, rank, how)
    assert (leftovers(), run_folders()) == ([], [])
    cleanup = report()["cleanup"]
    assert (cleanup["semaphores"], cleanup["segments"], cleanup["temp_folders"]) == (4, 10, 4)
    assert ("4 semaphores" in job.err) == (how not in ("success", "launcher"))


def test_each_attempt_starts_without_the_last_ones_objects():
    run("--max-restarts=1", script(IPC + "one_of_each('same'); sys.exit(1 - ATTEMPT)"))
    assert leftovers() == []


def test_an_object_outlives_its_rank_while_other_ranks_run():
    source = """
        from ipclib import *
        if RANK == 0:
            closed_shm("handed over"); ready(); sys.exit()
        wait_for("ready.0")
        wait_until(lambda: not os.path.exists("/proc/" + open("ready.0").read().strip()))
        closed_shm("handed over", flags=0)
    """
    run("--nproc=2", script(source))
    assert leftovers() == []


def test_what_the_job_only_opened_or_saved_stays():
    made = "closed_shm('staged'); closed_sem('theirs'); sysv_segment(7); sysv_semaphores(8)"
    assert outsider(IPC + made).code == 0
    source = """
        from ipclib import *
        closed_shm("staged", os.O_CREAT); closed_sem("theirs", os.O_CREAT)
        sysv_segment(7); sysv_semaphores(8)
        os.mkdir("/dev/shm/run"); open("/dev/shm/run/nccl-abcdef", "w")
        for name in ("torch_model.pt", "torch_0_1000", "nccl-report", "sem.txt"):
            open(f"/dev/shm/{name}", "w")
        closed_shm("renamed"); os.rename("/dev/shm/renamed", "/dev/shm/kept")
    """
    assert run(script(source)).err == ""
    assert leftovers() == [
        *("kept", "nccl-report", "run", "sem.theirs", "sem.txt", "staged"),
        *("sysv 0x7", "sysv 0x8", "torch_0_1000", "torch_model.pt"),
    ]
    assert os.listdir("/dev/shm/run") == ["nccl-abcdef"]


def test_what_took_an_objects_place_stays():
    source = """
        import tempfile; from ipclib import *
        closed_shm("a"); closed_shm("b"); mark("folder", tempfile.mkdtemp(prefix="pymp-"))
        ready(); wait_for("go")
    """
    job = start(script(source))
    job.marked("ready.0")
    swap = """
        from ipclib import *
        os.mkdir("precious"); mark("precious/data")
        folder = open("folder").read().strip()
        os.rmdir(folder); os.symlink(os.path.abspath("precious"), folder)
        os.unlink("/dev/shm/a"); closed_shm("a")
        os.unlink("/dev/shm/b"); os.symlink(os.path.abspath("precious/data"), "/dev/shm/b")
    """
    assert outsider(swap).code == 0
    touch("go")
    assert job.code == 0
    assert len(leftovers()) == 3 and lines_of("precious/data")


@pytest.mark.parametrize(
    "hold",
    [
        "fd = shm('x', flags=0)",
        "fd = shm('x', flags=0); libc.mmap(None, 4096, 1, 1, fd, 0); os.close(fd)",
        "libc.sem_open(b'/x', 0)",
        "libc.shmat(sysv_segment(7), None, 0)",
        "libc.semop(libc.semget(8, 0, 0), bytes([0, 0, 1, 0, 0, 0]), 1)",
    ],
    ids=["open", "mapped", "semaphore", "attached", "operated on"],
)
def test_what_an_outsider_holds_is_left_and_reported(hold):
    made = "closed_shm('x'); closed_sem('x'); sysv_segment(7); sysv_semaphores(8)"
    job = start(script(f"{IPC}{made}; ready(); wait_for('go')"))
    job.marked("ready.0")
    (holder,) = outsider(f"{IPC}{hold}; mark('holding'); idle()").marked("holding")
    touch("go")
    assert job.code == 0
    assert len(leftovers()) == 1
    assert "is in use by python" in job.err and f"(pid {holder})" in job.err


def test_a_holder_in_another_pid_namespace_is_respected():
    unshare = ["unshare", "--user", "--map-current-user", "--pid", "--fork", "--mount-proc"]
    job = Process(*unshare, RANKRUN, script(IPC + "closed_shm('x'); ready(); wait_for('go')"))
    job.marked("ready.0")
    with open("/dev/shm/x"):
        touch("go")
        assert job.code == 0
    assert leftovers() == ["x"] and "cannot be seen" in job.err


def test_keep_shm():
    made = "closed_shm('cache-1'); closed_sem('lock'); sysv_segment(7); closed_shm('other')"
    flags = ["--keep-shm", "/dev/shm/cache-*", "--keep_shm=/lock,0x00000007"]
    job = start(*flags, script(f"{IPC}{made}; ready(); idle()"))
    end(job, *job.marked("ready.0"), "launcher")
    assert leftovers() == ["cache-1", "sem.lock", "sysv 0x7"]


def test_hooked_calls_keep_their_results_and_errno():
    source = """
        from ipclib import *
        def show(name, *arguments):
            ctypes.set_errno(99)
            result = getattr(libc, name)(*arguments)
            print(name, bool(result) if name == "sem_open" else min(result, 9), ctypes.get_errno())
        for flags in (0, os.O_CREAT, os.O_CREAT, os.O_CREAT | os.O_EXCL):
            for name in (b"/a", b"/b/c", b"", b"/" + b"n" * 2000):
                show("shm_open", name, flags | os.O_RDWR, 0o600)
                show("sem_open", name, flags, 0o600, 1)
            show("open", b"/dev/shm/torch_%d_2" % os.getpid(), flags, 0o600)
            show("open", None, flags, 0o600)
            show("mkdir", b"/tmp/pymp-12345678", 0o700)
        for flags, size in [(0, 9), *((0o1600, size) for size in (0, 9, 9, 99999)), (0o3600, 9)]:
            show("shmget", 5, size, flags)
            show("semget", 5, size, flags)
        libc.shm_unlink(b"/a"); libc.sem_unlink(b"/a")
    """
    journaled = run("exec", "--no-python-hook", PYTHON, script(source)).out
    assert leftovers() == []
    plain = Process("unshare", "--user", "--map-current-user", "--ipc", PYTHON, script(source))
    assert plain.code == 0
    assert journaled.splitlines() == plain.out.splitlines()


def test_the_library_needs_only_libc_and_follows_the_users_own():
    needed = subprocess.check_output(["ldd", JOURNAL], text=True)
    assert "libstdc++" not in needed and "libgcc" not in needed
    show = ["exec", "sh", "-c", "echo $LD_PRELOAD"]
    assert run(*show, env={"LD_PRELOAD": "libm.so.6"}).out == f"libm.so.6:{JOURNAL}\n"
    assert run("exec", "--no-journal", *show[1:]).out == "\n"


def test_a_program_with_addresssanitizer_runs():
    assert run("exec", BUILD / "tests/sanitized", env={"LSAN_OPTIONS": "detect_leaks=0"}).err == ""
    assert leftovers() == ["unprovable"]


def test_an_installation_under_a_path_with_spaces_works():
    subprocess.run(["mkdir", "my tools"], check=True)
    subprocess.run(["cp", "-r", RANKRUN, BUILD / "lib", "my tools"], check=True)
    job = Process("my tools/rankrun", script(IPC + "closed_shm('x')"))
    assert (job.code, job.err, leftovers()) == (0, "", [])


def test_the_journal_stays_bounded_and_loses_nothing_under_forks_and_threads():
    source = """
        from ipclib import *
        journal = os.environ["RANKRUN_JOURNAL"].partition(":")[2]
        def churn(who):
            for n in range(25000):
                closed_shm(f"{who}-{n}")
                if n % 500: libc.shm_unlink(f"/{who}-{n}".encode())
        threads = [threading.Thread(target=churn, args=(f"t{n}",)) for n in range(2)]
        children = [child(lambda: churn(os.getpid())) for _ in range(2)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        for pid in children: os.waitpid(pid, 0)
        wait_until(lambda: os.path.getsize(journal) < 400_000)
    """
    run("--report=report.json", script(source))
    assert (leftovers(), report()["cleanup"]["segments"]) == ([], 200)


def test_a_kill_between_creating_and_recording_loses_nothing():
    source = """
        from ipclib import *
        def churn():
            while True:
                closed_shm(os.getpid()); libc.shm_unlink(f"/{os.getpid()}".encode())
        for _ in range(150):
            pid = child(churn)
            wait_until(lambda: open(f"/proc/{pid}/io").read().split()[7] != "0")
            os.kill(pid, signal.SIGKILL); os.waitpid(pid, 0)
    """
    run(script(source))
    assert leftovers() == []


def test_a_static_program_is_covered_by_the_pid_in_its_names():
    run("--no-python", STATIC)
    assert leftovers() == ["unprovable"]


@pytest.mark.parametrize("how", ["sigterm", "launcher"])
def test_so_is_a_static_child(how):
    job = start("exec", "sh", "-c", f"{STATIC} ready; true")
    end(job, *job.marked("ready"), how)
    assert leftovers() == ["unprovable"]


@pytest.mark.parametrize("flags", [[], ["--no-journal"]])
def test_a_name_with_a_ranks_pid_is_no_proof_if_it_is_older_or_the_rank_has_the_journal(flags):
    if flags:
        assert outsider(IPC + "for pid in range(99): closed_shm(f'torch_{pid}_1_0')").code == 0
        born = os.stat("/dev/shm/torch_98_1_0").st_mtime
        until(lambda: (touch("clock"), os.stat("clock").st_mtime > born + 0.05)[1])
    job = start(*flags, script("ready(); idle()"))
    (rank,) = job.marked("ready.0")
    assert outsider(f"{IPC}closed_shm('torch_{rank}_1_0', os.O_CREAT)").code == 0
    end(job, rank, "sigterm")
    assert f"torch_{rank}_1_0" in leftovers()


def start_loader(*arguments, name="0", command=()):
    return start(*command, JOBS / "loader.py", *arguments, env={"NAME": name})


@pytest.mark.parametrize("how", ["rank", "sigterm", "launcher"])
@pytest.mark.parametrize("sharing", ["file_descriptor", "file_system"])
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_real_dataloader_leaves_nothing(method, sharing, how):
    job = start_loader(method, sharing, command=["--shutdown-timeout=0.5"])
    (rank,) = job.marked("ready.0")
    assert leftovers()
    end(job, rank, how)
    assert (leftovers(), survivors()) == ([], set())


@pytest.mark.parametrize("how", ["rank", "sigterm", "launcher"])
def test_mp_spawn_under_exec_leaves_nothing(how):
    command = ["exec", "--shutdown-timeout=0.5", PYTHON]
    job = start_loader("fork", "file_system", "spawned", name=None, command=command)
    end(job, job.marked("ready.0", "ready.1")[0], how)
    assert (leftovers(), survivors()) == ([], set())


def test_killing_one_of_two_identical_jobs_does_not_harm_the_other():
    doomed, spared = (start_loader("spawn", "file_system", name=name) for name in "ab")
    doomed.marked("ready.a")
    (rank,) = spared.marked("ready.b")
    maps = Path(f"/proc/{rank}/maps").read_text().splitlines()
    inodes = {int(line.split()[4]) for line in maps if "/dev/shm/sem." in line}
    doomed.signal(signal.SIGKILL)
    until(lambda: len(run_folders()) == 1)
    assert {path.stat().st_ino for path in Path("/dev/shm").glob("sem.*")} == inodes != set()
    touch("go")
    assert (spared.code, spared.err, leftovers()) == (0, "", [])


def test_the_example_that_leaves_a_process():
    job = run("--linger=0.1", EXAMPLES / "leaves_a_process.py")
    assert "still ran" in job.err
    assert (leftovers(), survivors()) == ([], set())


@pytest.mark.parametrize("full", [True, False])
def test_sigbus_blames_dev_shm_only_if_it_was_full(full):
    mount_tmpfs("/dev/shm", "64m")
    source = f"""
        import mmap; from ipclib import *
        fd = shm("x"); os.ftruncate(fd, 100 * MIB)
        view = mmap.mmap(fd, 0)
        if not {full}: os.ftruncate(fd, 0)
        view.write(bytes(100 * MIB))
    """
    warning, block = run(script(source), expect=128 + signal.SIGBUS).err.split("\n", 1)
    assert "/dev/shm has only 64.0 MiB" in warning
    assert f"{'0 B' if full else '64.0 MiB'} free of 64.0 MiB" in block
    assert ("ran out of space" in block) == ("--shm-size" in block) == full


def test_a_job_runs_without_a_state_folder():
    mount_tmpfs(WORK / "full", "4k")
    (WORK / "full/filler").write_bytes(bytes(4096))
    job = run(script("print('ran')"), env={"RANKRUN_STATE_DIR": "full/state"})
    assert job.out == "ran\n" and "without tracebacks and shared-memory cleanup" in job.err


def test_open_mpis_segments_are_counted_and_removed():
    mpirun = [Path(PYTHON).with_name("mpirun"), "--oversubscribe", "--mca", "btl", "self,sm"]
    source = """
        from mpi4py import MPI
        MPI.COMM_WORLD.sendrecv(bytes(MIB), 1 - MPI.COMM_WORLD.rank)
        mark(f"up.{MPI.COMM_WORLD.rank}"); idle()
    """
    job = start("exec", "--", *mpirun, "-n", "2", PYTHON, script(source))
    job.marked("up.0", "up.1")
    assert sum(name.startswith("sm_segment.") for name in leftovers()) == 2
    job.signal(signal.SIGKILL)
    until(lambda: not leftovers(), "the segments to go")


def test_inner_launchers_leave_no_temporary_files_but_their_only_logs():
    others = Path("/tmp/torchelastic_of_other")
    others.mkdir()
    source = """
        import torch.multiprocessing
        def fail(_): raise ValueError
        if __name__ == "__main__": print("kept"); torch.multiprocessing.spawn(fail)
    """
    run("exec", "--", TORCHRUN, script(source), expect=1)
    assert list(Path("/tmp").glob("*torch*")) == [others]
    run("exec", "--", TORCHRUN, "--redirects=1", script(source), expect=1)
    assert [log.read_text() for log in Path("/tmp").glob("torch*/**/stdout.log")] == ["kept\n"]
