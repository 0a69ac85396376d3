"""What must hold on every platform. Usage: acceptance.py RANKRUN, as an ordinary user.

It needs nothing but the standard library and PyTorch, since it also runs in guests and containers.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKRUN = Path(sys.argv[1])
EXAMPLES = RANKRUN.parents[1] / "share/doc/rankrun/examples"
PRELUDE = """
import _posixshmem, ctypes, os, signal, sys, time
def mark(name, pid=0):
    with open(name + ".new", "w") as file: print(pid or os.getpid(), file=file)
    os.rename(name + ".new", name)
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.01)
def child(body):
    if os.fork() == 0: os.setsid(); body(); os._exit(0)
def mess(dumpable=1):
    _posixshmem.shm_open("/acceptance", os.O_CREAT | os.O_RDWR)
    child(lambda: (ctypes.CDLL(None).prctl(4, dumpable), mark("helper"), wait_for("never")))
    wait_for("helper")
"""


def start(source, *flags, wrapped=False):
    Path("job.py").write_text(PRELUDE + source)
    shell = ["--no-python", "sh", "-c", f"{sys.executable} job.py; exit $?"]
    command = [RANKRUN, "--no-slurm", *flags, *(shell if wrapped else ["job.py"])]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def expect(job, status, *texts):
    said = job.communicate()[1]
    assert job.returncode == status and all(text in said for text in texts), (job.returncode, said)


def until(condition):
    give_up_at = time.monotonic() + 480
    while not condition():
        assert time.monotonic() < give_up_at
        time.sleep(0.01)


def marked(name):
    until(Path(name).exists)
    return int(Path(name).read_text())


def is_gone(pid):
    try:
        os.kill(pid, 0)
        return ") Z" in Path(f"/proc/{pid}/stat").read_text()
    except (ProcessLookupError, FileNotFoundError) as error:
        return isinstance(error, ProcessLookupError)


def is_clean():
    return is_gone(marked("helper")) and not Path("/dev/shm/acceptance").exists()


def the_example_trains():
    example = [EXAMPLES / "ddp_train.py", "--checkpoint=model.pt", "--epochs=1"]
    out = subprocess.check_output([RANKRUN, "--no-slurm", "--nproc=2", *example], text=True)
    assert "final weights" in out


def a_failure_leaves_nothing():
    expect(start("mess(dumpable=0); raise KeyError(7)"), 1, "KeyError: 7", "cleaned  1 process")
    assert is_clean()


def a_killed_launcher_leaves_nothing():
    job = start("mess(dumpable=0); wait_for('never')")
    marked("helper")
    job.kill()
    until(is_clean)


def clean_finishes_a_run_that_died_whole():
    job = start("mess(); mark('keeper', os.getppid()); wait_for('never')")
    marked("keeper")
    job.send_signal(signal.SIGSTOP)
    os.waitpid(job.pid, os.WUNTRACED)
    os.kill(marked("keeper"), signal.SIGKILL)
    until(lambda: is_gone(marked("keeper")))
    job.kill()
    job.wait()
    subprocess.run([RANKRUN, "clean"], check=True, stdin=subprocess.DEVNULL)
    assert is_clean()


def a_budget_holds():
    source = "child(lambda: (held := b'x' * (300 << 20), wait_for('never'))); wait_for('never')"
    expect(start(source, "--max-rss=150M"), 137, "went over its memory budget")


def pages_shared_after_a_fork_count_once():
    source = "held = b'x' * (100 << 20)\nfor _ in range(4): child(lambda: time.sleep(2))\n"
    expect(start(source + "time.sleep(2.5)", "--max-rss=200M"), 0)


def a_notice_passes_the_wrapper():
    source = "signal.signal(signal.SIGUSR1, lambda *_: sys.exit()); mark('up'); wait_for('never')"
    job = start(source, wrapped=True)
    marked("up")
    job.send_signal(signal.SIGUSR1)
    expect(job, 0)


def a_rank_that_is_not_dumpable_may_save():
    job = start(
        "ctypes.CDLL(None).prctl(4, 0); mess(dumpable=0)\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(mark('saved')))\n"
        "mark('up'); wait_for('never')",
        "--shutdown-timeout=1h",
    )
    marked("up")
    job.terminate()
    expect(job, 143)
    assert Path("saved").exists() and is_clean()


def a_rank_lives_on_after_showing_its_stack():
    job = start("mark('up'); wait_for('go')")
    marked("up")
    assert "wait_for('go')" in subprocess.check_output([RANKRUN, "stacks", str(job.pid)], text=True)
    Path("go").touch()
    expect(job, 0)


def doctor_passes():
    checks = json.loads(subprocess.check_output([RANKRUN, "doctor", "--json"]))["checks"]
    for check in checks:
        print("doctor", check["name"], check["status"], check["found"])
    assert [check["status"] for check in checks if check["name"] == "containment"] == ["ok"]


assert os.geteuid() != 0
os.environ["PYTHON_EXEC"] = sys.executable
for scenario in (
    a_failure_leaves_nothing,
    a_killed_launcher_leaves_nothing,
    clean_finishes_a_run_that_died_whole,
    a_budget_holds,
    pages_shared_after_a_fork_count_once,
    a_notice_passes_the_wrapper,
    a_rank_that_is_not_dumpable_may_save,
    a_rank_lives_on_after_showing_its_stack,
    the_example_trains,
    doctor_passes,
):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        scenario()
        print("passed", scenario.__name__, flush=True)
print("all passed on", os.confstr("CS_GNU_LIBC_VERSION"), "and Linux", os.uname().release)
