"""Seeded faults at random moments, beside a bystander. scripts/chaos runs many more of them.

Each run has 1 to 4 ranks. It kills, stops or signals a rank, a helper, a keeper or the launcher
during start-up, running or teardown. Four runs in five also have one of the HARDSHIPS.
"""

import collections
import contextlib
import os
import random
import resource
import shutil
import socket
import struct
import time
from pathlib import Path
from signal import SIGCONT, SIGINT, SIGKILL, SIGSEGV, SIGSTOP, SIGTERM, SIGUSR1

import pytest
from harness import (
    BUILD,
    SANITIZED,
    WORK,
    children_of,
    leftovers,
    lines_of,
    named,
    report,
    run,
    run_folders,
    signal_if_there,
    start,
    survivors,
    touch,
    until,
)
from sandbox import mount_tmpfs

RANK = BUILD / "tests/chaos_rank"
RUNS = int(os.environ.get("RANKRUN_CHAOS_RUNS", 100))
FIRST_SEED = int(os.environ.get("RANKRUN_CHAOS_SEED", 0))
RESTARTS = int(os.environ.get("RANKRUN_SOAK_RESTARTS", 300))
SIGNALS = {
    "chaos-rank": [SIGKILL, SIGTERM, SIGSEGV, SIGSTOP],
    "chaos-helper": [SIGKILL, SIGSTOP],
    "rr-keeper": [SIGKILL, SIGTERM, SIGSTOP],
    "launcher": [SIGKILL, SIGTERM, SIGINT, SIGUSR1, SIGSTOP],
    "launcher and keepers": [SIGKILL],
}
HARDSHIPS = [
    *[None] * 3,
    *["disk", "descriptors", "pids"] * 2,
    "replaced LD_PRELOAD",
    "deleted state",
    "daemons allowed",
    "budget",
    "busy store",
    "blocked log",
]


def reap_orphans(*but):
    """The test is PID 1."""
    for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - {1, *but}:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


class Trial:
    def __init__(self, seed, spared):
        self.dice, self.spared = random.Random(seed), spared
        self.ranks = self.dice.randint(1, 4)
        self.moment = self.dice.choice(["start-up", "running", "teardown"])
        self.hardship = self.dice.choice(HARDSHIPS)
        self.statuses = set()
        self.folders = set(run_folders())
        self.stopped = []
        self.needs_clean = False

    def start(self):
        flags = [
            f"--nproc={self.ranks}",
            "--report=report.json",
            "--shutdown-timeout=5",
            "--linger=0",
        ]
        if self.hardship == "disk":
            flags += ["--log-dir=full", "--tee=3"]
        flags += {
            "daemons allowed": ["--leave-running=tmux*"],
            "budget": ["--max-rss=64M"],
            "busy store": ["--master-port=29700"],
            "blocked log": ["--log-dir=logs", "--redirects=3"],
        }.get(self.hardship, [])
        wrapper = {
            "replaced LD_PRELOAD": ["env", "LD_PRELOAD=libm.so.6"],
            "blocked log": ["sh", "-c", 'mkfifo "$TORCHELASTIC_ERROR_FILE"; exec "$0"'],
        }.get(self.hardship, [])
        limits = {
            "descriptors": (resource.RLIMIT_NOFILE, self.dice.randint(6, 48)),
            "pids": (resource.RLIMIT_NPROC, self.dice.randint(1, 20)),
        }
        options = {}
        if (
            self.hardship in limits and not SANITIZED
        ):  # a sanitizer needs threads and files of its own
            which, most = limits[self.hardship]
            # A user of its own, whose processes alone are counted.
            user = (
                dict.fromkeys(("user", "group"), 50000 + self.dice.randrange(9999))
                if os.getuid() == 0
                else {}
            )
            options = {"preexec_fn": lambda: resource.setrlimit(which, (most, most)), **user}
            self.statuses.add(125)
        self.user = {key: value for key, value in options.items() if key != "preexec_fn"}
        self.job = start(*flags, "--no-python", *wrapper, RANK, **options)

    def own(self, name):
        return [pid for pid in named(name) if pid not in self.spared]

    def await_ranks(self):
        until(
            lambda: len(self.own("chaos-rank")) == self.ranks or self.job.popen.poll() is not None
        )

    def add_hardship(self):
        if self.hardship == "deleted state":
            (folder,) = set(run_folders()) - self.folders
            shutil.rmtree(folder.rename(f"/tmp/{folder.name}"))  # at one go, as it is made again
            until((folder / "journal").exists)
        if self.hardship == "busy store":
            self.client = socket.create_connection(("127.0.0.1", 29700))
            append = b"\x09" + struct.pack("<Qc", 1, b"k") + struct.pack("<Q", 999) + bytes(999)
            self.client.sendall(struct.pack("<BI", 0, 0x3C85F7CE) + append * 4000)

    def strike(self, whom, number):
        """Notes the statuses that this may rightly lead to."""
        # Until it has run its program, a rank has its keeper's name.
        keepers = sorted({*self.own("rr-keeper")} & {*children_of(self.job.pid)})
        if whom.startswith("launcher"):
            targets = [self.job.pid] + (keepers if "keepers" in whom else [])
            # Before it has taken its signals, nothing has started, and they act as on any program.
            self.statuses |= set() if number == SIGSTOP else {-number, 128 + number}
            self.needs_clean |= number == SIGKILL and (
                "keepers" in whom or self.moment == "start-up"
            )
        elif candidates := keepers if whom == "rr-keeper" else self.own(whom):
            targets = [self.dice.choice(candidates)]
            if number != SIGSTOP and (
                whom == "chaos-rank" or (whom, number) == ("rr-keeper", SIGKILL)
            ):
                self.statuses.add(128 + number)
                self.victim = targets[0] if whom == "chaos-rank" else None
        else:
            return
        for pid in targets if self.job.popen.poll() is None else []:
            signal_if_there(pid, number)
        if number == SIGSTOP and whom in ("launcher", "chaos-rank"):
            self.stopped += targets

    def play(self):
        self.victim = None
        self.start()
        if self.moment != "start-up":
            self.await_ranks()
            self.add_hardship()
        if self.moment == "teardown":
            self.strike("chaos-rank", SIGSEGV)
        time.sleep(self.dice.uniform(0, 0.008))  # the random moment
        whom = self.dice.choice(list(SIGNALS))
        self.fault = whom, self.dice.choice(SIGNALS[whom])
        self.strike(*self.fault)
        time.sleep(self.dice.uniform(0, 0.004))
        for pid in self.stopped:
            signal_if_there(pid, SIGCONT)
        # An early signal can find no rank, and a keeper that has no rank yet is replaced.
        may_be_harmless = self.moment == "start-up" and self.fault in (
            ("launcher", SIGUSR1),
            ("rr-keeper", SIGKILL),
        )
        if may_be_harmless or self.statuses <= {125}:
            self.statuses |= {0, 125} if may_be_harmless else {0}
            touch("end")

    def judge(self, objects):
        status = self.job.code
        assert status in self.statuses, f"{status} is none of {self.statuses}"
        if status > 128 and 125 not in self.statuses:
            cause = report()["root_cause"]
            assert cause["kind"] == (
                "interrupted"
                if self.fault[0] == "launcher" and status == 128 + self.fault[1] != 138
                else "signal"
            )
            assert self.moment == "teardown" or self.victim in (None, cause["pid"])
        if self.needs_clean or status < 0:
            until(lambda: not self.own("rr-keeper"), "the keepers")
            # Keepers leave nothing but, if the launcher was just then removing it, its own folder.
            assert self.needs_clean or 125 in self.statuses or leftovers() == objects
            for folder in run_folders():
                if not (folder / "run.json").exists():  # clean waits a minute for it to appear
                    shutil.rmtree(folder)
            run("clean", **self.user)
        return status


@pytest.mark.parametrize("part", range(4))
def test_faults_leave_nothing_and_harm_no_bystander(part):
    mount_tmpfs(WORK / "full", "4k")
    (WORK / "full/ballast").write_bytes(bytes(4096))
    os.mkdir("elsewhere")
    bystander = start(
        "--nproc=2", "--no-python", RANK, cwd="elsewhere", stdout=open(os.devnull, "w")
    )
    until(lambda: len(leftovers()) == 12)
    # By name, since the launcher's GPU probe comes and goes.
    spared = {bystander.pid, *named("rr-keeper"), *named("chaos-rank"), *named("chaos-helper")}
    assert len(spared) == 9
    objects, folders = leftovers(), run_folders()
    endings = collections.Counter()
    for seed in range(FIRST_SEED + part, FIRST_SEED + RUNS, 4):
        for path in [*WORK.glob("*.std*"), WORK / "end", WORK / "report.json"]:
            path.unlink(missing_ok=True)
        trial = Trial(seed, spared)
        try:
            trial.play()
            endings[trial.judge(objects)] += 1
            until(lambda: survivors() == spared, "no survivor")
            changed = {*leftovers(), *run_folders()} ^ {*objects, *folders}
            assert not changed
        except BaseException as error:
            error.add_note(f"seed {seed}: {vars(trial)}")
            raise
        reap_orphans(bystander.pid)
    touch("elsewhere/end")
    bystander.signal(SIGTERM)
    assert bystander.code == 143 and not leftovers()
    print(f"{endings.total()} runs, by status: {dict(endings)}", flush=True)


@pytest.mark.skipif(SANITIZED, reason="a sanitizer holds freed memory back")
def test_restarts_leave_the_launchers_memory_and_descriptors_flat():
    checkpoints = (RESTARTS // 2, RESTARTS)
    rank = f"""
        {RANK} > /dev/null & echo step
        case $TORCHELASTIC_RESTART_COUNT in {checkpoints[0]}|{checkpoints[1]})
            echo $PPID >> at.$TORCHELASTIC_RESTART_COUNT
            until [ -e go.$TORCHELASTIC_RESTART_COUNT ]; do sleep 0.01; done
        esac
        exit 1
    """
    flags = [
        "--nproc=2",
        f"--max-restarts={RESTARTS}",
        "--max-backoff=0",
        "--shutdown-timeout=1h",  # no process may miss its SIGTERM
        "--tee=3",
        "--log-dir=logs",
        "--max-rss=1G",
    ]
    job = start(*flags, "--no-python", "sh", "-c", rank)
    readings = []
    for count in checkpoints:
        job.until(lambda count=count: len(lines_of(f"at.{count}")) == 2)
        pids = [job.pid, *sorted(lines_of(f"at.{count}"))]
        kib = sum(
            int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0])
            for pid in pids
        )
        readings.append((kib, sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)))
        touch(f"go.{count}")
    assert job.code == 1 and not leftovers()
    print(f"KiB and descriptors after {checkpoints} restarts: {readings}", flush=True)
    # The sampler holds a descriptor for each process that it has seen so far in the attempt.
    assert readings[1][1] <= readings[0][1] + 16
    # Early on, its threads' heaps still settle. The long soak passes the trimming of events.jsonl.
    assert readings[1][0] < readings[0][0] + (200 if RESTARTS > 2000 else 600)
