"""Where the journal could fail, cleanup goes on or says what may be left."""

import os
import shutil
from pathlib import Path

import pytest
from harness import (
    BUILD,
    PYTHON,
    UID,
    WORK,
    Process,
    kill_launcher_and_keepers,
    leftovers,
    run,
    run_folders,
    script,
    start,
    touch,
)
from sandbox import mount_tmpfs

MAKE = "from ipclib import *; closed_shm('segment')"


@pytest.mark.parametrize(
    "wrapper",
    [
        'LD_PRELOAD=libm.so.6 "$@"; exit',
        'export LD_PRELOAD=libm.so.6; exec "$@"',
        'env LD_PRELOAD=libm.so.6 "$@"',
    ],
)
def test_a_wrapper_that_replaces_ld_preload_loses_nothing(wrapper):
    job = script(MAKE + "; print(os.environ['LD_PRELOAD'])")
    done = run("--no-python", "bash", "-c", wrapper, "bash", PYTHON, job)
    assert done.out.startswith("libm.so.6:") and not done.err and not leftovers()


@pytest.mark.parametrize("wrapper", [["env", "-i"], ["env", "-u", "LD_PRELOAD"]])
def test_what_a_program_without_the_library_may_have_left_is_named_and_stays(wrapper):
    Path("/dev/shm/older").touch()
    os.chown("/dev/shm/older", UID, -1)
    run("exec", "sleep", "0.05")  # files are stamped in ticks
    done = run("--no-python", *wrapper, PYTHON, script(MAKE))
    assert "/dev/shm/segment may be the job's" in done.err and "LD_PRELOAD" in done.err
    assert "older" not in done.err and leftovers() == ["older", "segment"]
    assert not run("--no-python", *wrapper, "true").err


def test_a_neighbours_files_are_not_said_to_be_left():
    """ctypes.util.find_library, for one, runs ldconfig with a bare environment."""
    job = start(script("subprocess.run(['/bin/true'], env={}); ready(); wait_for('go')"))
    job.marked("ready.0")
    neighbour = Process("sleep", "999").pid
    for name in (f"torch_{neighbour}_1_0", "__KMP_REGISTERED_LIB_99999_0"):
        Path("/dev/shm", name).touch()
        os.chown(Path("/dev/shm", name), UID, -1)
    touch("go")
    assert job.code == 0 and not job.err and len(leftovers()) == 2


@pytest.mark.skipif(os.getuid() != 0, reason="only root can change its user")
def test_a_rank_that_changes_its_user_says_what_it_may_have_left():
    source = "import ipclib; os.setuid(50001); " + MAKE
    done = run(script(source), user=0, group=0)
    assert "/dev/shm/segment may be the job's" in done.err and "changed its user" in done.err


@pytest.mark.parametrize("segments", [1, 3000])
def test_a_full_state_folder(segments):
    mount_tmpfs(WORK / "state", "256k")
    source = f"""
        from ipclib import *
        os.system("cat /dev/zero > state/fill 2> /dev/null")
        for n in range({segments}): closed_shm(f"segment{{n}}")
    """
    done = run(script(source), env={"RANKRUN_STATE_DIR": WORK / "state"})
    assert bool(leftovers()) == (segments > 1) == ("a full state folder" in done.err)
    assert len(leftovers()) < segments


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_deleted_state_folder_is_made_again(is_killed):
    source = """
        import shutil
        from ipclib import *
        closed_shm("before")
        shutil.rmtree(os.path.dirname(os.path.dirname(os.environ["RANKRUN_HEARTBEAT"])))
        closed_shm("meanwhile"); wait_for("go"); closed_shm("after"); ready(); wait_for("end")
    """
    job = start(script(source))
    job.until(
        lambda: "had its state folder deleted" in job.err and list(Path("/tmp").glob("*/*/journal"))
    )
    run("clean")
    assert leftovers() == ["before", "meanwhile"]
    touch("go")
    job.marked("ready.0")
    if is_killed:
        kill_launcher_and_keepers(job)
        run("clean")
    else:
        touch("end")
        assert job.code == 0
    assert not leftovers() and not run_folders()


def test_spaces_in_the_install_path_and_the_state_folder():
    os.makedirs("my tools/bin")
    shutil.copy(BUILD / "rankrun", "my tools/bin")
    shutil.copytree(BUILD / "lib", "my tools/lib")
    job = script(MAKE + "; raise KeyError(7)")
    done = Process(WORK / "my tools/bin/rankrun", job, env={"RANKRUN_STATE_DIR": WORK / "my state"})
    assert done.code == 1 and "ld.so" not in done.err and "\n  KeyError: 7" in done.err
    assert not leftovers()


def test_a_dead_runs_huge_journal_is_left_for_clean():
    job = start(script(MAKE + "; ready(); idle()"))
    job.marked("ready.0")
    kill_launcher_and_keepers(job)
    os.truncate(run_folders()[0] / "journal", 64 << 20)
    assert "run rankrun clean" in run("exec", "true").err and leftovers() == ["segment"]
    assert not run("exec", "true").err
    run("clean")
    assert not leftovers() and not run_folders()


def test_what_another_run_has_recorded_is_not_named():
    job = start("--no-python", "env", "-i", PYTHON, script("mark('begun'); wait_for('ready.0')"))
    job.marked("begun")
    start(script(MAKE + "; ready(); idle()"))
    assert job.code == 0 and not job.err
