"""Starts the real rankrun as an ordinary user, and looks at what it leaves."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from sandbox import WORK

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("RANKRUN_BUILD_DIR", ROOT / "build")).resolve()
RANKRUN = Path(os.environ.get("RANKRUN_TEST_PROGRAM", BUILD / "rankrun"))
JOBS = ROOT / "tests/jobs"
EXAMPLES = ROOT / "examples"
PYTHON = sys.executable
OLD_PYTHON = str(ROOT / ".deps/old-torch/bin/python")
TORCHRUN = Path(PYTHON).with_name("torchrun")
UID = os.getuid() or 65534
AS_USER = {"user": UID, "group": UID, "extra_groups": []} if os.getuid() == 0 else {}
ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "HOME": str(WORK),
    "PYTHON_EXEC": PYTHON,
    "PYTHONDONTWRITEBYTECODE": "1",
}
SANITIZED = bool(os.environ.get("RANKRUN_TEST_SANITIZER"))
if SANITIZED:
    # Keepers end with _exit, and LeakSanitizer needs ptrace and a free thread.
    ENVIRONMENT["ASAN_OPTIONS"] = (
        f"log_path={WORK}/sanitizer:detect_leaks=0:verify_asan_link_order=0"
    )
    ENVIRONMENT["UBSAN_OPTIONS"] = f"log_path={WORK}/sanitizer:print_stacktrace=1"
    ENVIRONMENT["TSAN_OPTIONS"] = (
        f"log_path={WORK}/sanitizer:die_after_fork=0:atexit_sleep_ms=0:report_thread_leaks=0"
    )
# Only a failing test waits this long. The slowest job takes 4 minutes on an overloaded machine.
PATIENCE = float(os.environ.get("RANKRUN_TEST_PATIENCE", 480))

_numbers = itertools.count()


def until(condition, what="the condition"):
    give_up_at = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"gave up waiting for {what}"
        time.sleep(0.003)
    return value


def script(source, name=None):
    """Writes a job. It can use all that jobs/ranklib.py defines."""
    path = WORK / (name or f"job{next(_numbers)}.py")
    prelude = f"import sys; sys.path.append({str(JOBS)!r}); from ranklib import *\n"
    path.write_text(prelude + textwrap.dedent(source))
    return path


def lines_of(name):
    path = WORK / name
    return path.read_text().splitlines() if path.exists() else []


def touch(name):
    (WORK / name).write_text("\n")


class Process:
    def __init__(self, *command, env=None, **options):
        number = next(_numbers)
        self._out, self._err = WORK / f"{number}.stdout", WORK / f"{number}.stderr"
        environment = {**ENVIRONMENT, **(env or {})}
        with open(self._out, "w") as out, open(self._err, "w") as err:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **AS_USER}
            self.popen = subprocess.Popen(
                [str(word) for word in command],
                env={name: str(value) for name, value in environment.items() if value is not None},
                **{"start_new_session": True, **defaults, **options},
            )
        self.pid = self.popen.pid

    @property
    def out(self):
        return self._out.read_bytes().decode(errors="replace")

    @property
    def err(self):
        return self._err.read_bytes().decode(errors="replace")

    @property
    def code(self):
        return self.popen.wait(PATIENCE)

    def signal(self, number):
        os.kill(self.pid, number)

    def until(self, condition, what="the condition"):
        """As until(), but fails at once if this process ends first."""

        def holds():
            ended = self.popen.poll() is not None
            value = condition()
            assert value or not ended, f"it ended with {self.code} before {what}"
            return value

        return until(holds, what)

    def marked(self, *names):
        """Waits for the job's mark() calls, and returns the pids that made them."""
        return [int(self.until(lambda n=name: lines_of(n), name)[0]) for name in names]


def start(*arguments, **options):
    return Process(RANKRUN, *arguments, **options)


def run(*arguments, expect=0, **options):
    process = start(*arguments, **options)
    assert process.code == expect
    return process


def status():
    """Through a pipe, since a test that polls it would show each answer when it fails."""
    asked = start("status", "--json", stdout=subprocess.PIPE)
    return json.loads(asked.popen.communicate()[0])["jobs"][0]


def report():
    return json.loads((WORK / "report.json").read_text())


def _stat_of(pid):
    """The name, state and parent of a process. Any process may end between listing and reading."""
    try:
        text = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return None, None, None
    name, _, rest = text.partition("(")[2].rpartition(")")
    state, parent = rest.split()[:2]
    return name, state, int(parent)


def state_of(pid):
    return _stat_of(pid)[1]


def parent_of(pid):
    parent = _stat_of(pid)[2]
    assert parent, f"process {pid} is gone"
    return parent


def processes():
    """The state of every process but the test itself, which reaps no orphans."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1")
    return {pid: state for pid in pids if (state := state_of(pid))}


def survivors():
    return {pid for pid, state in processes().items() if state != "Z"}


def named(name):
    return sorted(pid for pid in survivors() if _stat_of(pid)[0] == name)


def children_of(parent):
    return sorted(pid for pid in survivors() if _stat_of(pid)[2] == parent)


def signal_if_there(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def run_folders():
    return list(Path("/tmp").glob("rankrun-*/*"))


def assert_peak_rss_below(pid, mib):
    status = Path(f"/proc/{pid}/status").read_text()
    if not SANITIZED:  # a sanitizer holds freed memory back
        assert int(status.split("VmHWM:")[1].split()[0]) / 1024 < mib


def leftovers():
    """Every IPC object and library temp folder in the sandbox."""
    tables = (Path("/proc/sysvipc", kind).read_text().splitlines() for kind in ("shm", "sem"))
    sysv = [f"sysv {int(row.split()[0]):#x}" for table in tables for row in table[1:]]
    folders = [
        path.name for path in Path("/tmp").glob("*") if path.name.startswith(("pymp", "torch-"))
    ]
    return sorted(os.listdir("/dev/shm") + sysv + folders)


def outsider(source):
    """Runs a job without rankrun, as the same user."""
    return Process(PYTHON, script(source))


def kill_launcher_and_keepers(job):
    """So that neither gets to clean up after the other."""
    job.signal(signal.SIGSTOP)
    until(lambda: state_of(job.pid) == "T")
    for pid in children_of(job.pid):
        os.kill(pid, signal.SIGKILL)
        until(lambda pid=pid: state_of(pid) in ("Z", None))
    job.signal(signal.SIGKILL)
    assert job.code == -signal.SIGKILL
