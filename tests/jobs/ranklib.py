"""What the tests' small jobs are made of. Their marks are files in the working folder."""

import os
import signal
import subprocess
import sys
import threading
import time

RANK = int(os.environ.get("LOCAL_RANK", 0))
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
MIB = 1 << 20
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def mark(name, text=None):
    with open(name, "a") as file:
        file.write(f"{os.getpid() if text is None else text}\n")


def wait_until(condition):
    while not condition():
        time.sleep(0.003)


def wait_for(*names):
    wait_until(lambda: all(os.path.exists(name) and os.path.getsize(name) for name in names))


def idle():
    wait_until(lambda: False)


def ready():
    mark(f"ready.{RANK}")


def child(body, detached=False):
    if pid := os.fork():
        return pid
    try:
        if detached:
            os.setsid()
        body()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def orphan(body):
    """Runs body in a session of its own, with no parent left."""
    os.waitpid(child(lambda: child(body), detached=True), 0)


def daemon():
    """An orphan with no environment and none of our files."""
    null = subprocess.DEVNULL

    def start():
        sleeper = subprocess.Popen(["/bin/sleep", "999"], env={}, stdout=null, stderr=null)
        mark(f"daemon.{RANK}", sleeper.pid)

    os.waitpid(child(start, detached=True), 0)


def family():
    child(idle)
    daemon()
    ready()


def note_signals(who, numbers=STOP_SIGNALS):
    for number in numbers:
        signal.signal(number, lambda got, _: mark(f"got.{who}", got))
    mark(f"listening.{who}")


def in_thread(body):
    threading.Thread(target=body, daemon=True).start()


def use_gpu(mib, gpu=0, listed_as=None, listed_while=None, kind="compute", opens=True):
    """Tells the simulated driver of this process's memory on a GPU."""
    if opens and os.path.exists(f"/dev/nvidia{gpu}"):
        os.open(f"/dev/nvidia{gpu}", os.O_RDWR)
    pid = os.getpid()
    life = pid if listed_while is None else listed_while
    with open(f"use.{pid}", "w") as file:
        print("process", gpu, listed_as or pid, mib, kind, life, file=file)
    os.replace(f"use.{pid}", f"{os.environ['SIMGPU']}/use.{pid}.{gpu}.{kind}")


def worker_pid():
    """0 in the twins that check a loader worker's renewal, whose batches must be equal."""
    return os.getpid() if os.readlink("/proc/self") == str(os.getpid()) else 0


def hold(mib):
    return bytearray(b"x") * (mib * MIB)


def grow(allocate=hold, step=8, pause=0.005, up_to=2048, then=idle):
    """Leaks, and then waits to be stopped."""
    held = []
    for _ in range(up_to // step):
        held.append(allocate(step))
        time.sleep(pause)
    then()
