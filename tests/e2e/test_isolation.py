import os
import signal

import pytest
from harness import (
    RANKRUN,
    UID,
    Process,
    children_of,
    leftovers,
    lines_of,
    named,
    outsider,
    processes,
    report,
    run,
    run_folders,
    script,
    signal_if_there,
    start,
    state_of,
    survivors,
    touch,
    until,
)
from sandbox import mount_tmpfs

LEAKY = """
    from ipclib import *
    one_of_each("x"); open("/dev/shm/unprovable", "w"); family(); idle()
"""


def test_the_job_sees_only_its_own_and_keeps_its_identity_and_limits():
    mount_tmpfs("/dev/shm", "200m")
    assert outsider("open('/dev/shm/staged', 'w')").code == 0
    source = f"""
        space = os.statvfs("/dev/shm")
        assert (os.listdir("/dev/shm"), space.f_blocks * space.f_frsize) == ([], 200 * MIB)
        assert (os.getuid(), open("/proc/1/comm").read()) == ({UID}, "rr-init\\n")
        sys.exit(7)
    """
    run("--isolate", script(source), expect=7)
    assert (leftovers(), processes()) == (["staged"], {})


@pytest.mark.parametrize("victims", ["rankrun", "rr-init", "rankrun rr-keeper"])
def test_the_kernel_frees_everything(victims):
    job = start("--isolate", script(LEAKY))
    job.marked("ready.0")
    for pid in [pid for name in victims.split() for pid in named(name)]:
        signal_if_there(pid, signal.SIGKILL)
    until(lambda: not survivors())
    run("clean")  # for the temp folders
    assert (leftovers(), run_folders()) == ([], [])


def test_after_sigkill_of_the_outer_process_the_keepers_still_finish():
    job = start("--isolate", "--report=report.json", script(LEAKY))
    job.marked("ready.0")
    job.signal(signal.SIGKILL)
    until(lambda: not survivors())
    assert (leftovers(), run_folders(), report()["exit_code"]) == ([], [], 137)


def test_signals_are_relayed_once():
    source = "note_signals('rank', [signal.SIGUSR1, signal.SIGINT]); wait_for('go')"
    job = start("--isolate", script(source))
    job.marked("listening.rank")
    (rank,) = children_of(*named("rr-keeper"))
    job.signal(signal.SIGTSTP)
    until(lambda: state_of(rank) == state_of(job.pid) == "T")
    job.signal(signal.SIGCONT)
    for count, number in enumerate([signal.SIGUSR1, signal.SIGINT], 1):
        os.killpg(job.pid, number)
        job.until(lambda count=count: len(lines_of("got.rank")) >= count)
    touch("go")
    assert (job.code, lines_of("got.rank")) == (130, ["10", "2"])


def test_it_is_refused_where_the_kernel_forbids_it():
    forbid = 'echo 0 >/proc/sys/user/max_pid_namespaces; exec "$@"'
    job = Process(
        "unshare", "-Ur", "sh", "-c", forbid, "sh", RANKRUN, "--isolate", script("ready()")
    )
    assert job.code == 125
    assert "--isolate is not possible here" in job.err and not lines_of("ready.0")
