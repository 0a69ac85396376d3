"""How soon a SIGTERM reaches the ranks while the launcher is in trouble, and the store's appends.

Usage: python bench/responsiveness.py, with a Python that has PyTorch, after scripts/build.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

RANKRUN = Path(__file__).resolve().parents[1] / "build/rankrun"
RUNS = int(os.environ.get("RUNS", 10))

# Rank 0 notes when its signal comes. Rank 1 makes the trouble.
PRELUDE = """
import os, signal, socket, struct, sys, time
def note(*_): open("signalled", "w").write(str(time.monotonic())); os._exit(0)
if os.environ["RANK"] == "0":
    signal.signal(signal.SIGTERM, note); open("listening", "w"); time.sleep(60)
field = lambda data: struct.pack("Q", len(data)) + data
def client():
    link = socket.create_connection(("127.0.0.1", int(os.environ["MASTER_PORT"])))
    link.sendall(b"\\0\\xce\\xf7\\x85\\x3c"); return link
def begin(): open("begun", "w")
"""
TROUBLES = {
    "none": "begin(); time.sleep(60)",
    "a log file that blocks": "begin()\nwhile True: print('x' * 1000)",
    "appends to a value of 4 MiB": """
link = client(); link.sendall(b"\\1" + field(b"k") + field(bytes(4 << 20))); begin()
while True: link.sendall((b"\\x09" + field(b"k") + field(b"y")) * 3000)
""",
    "replies of 120 MiB": """
link = client(); link.sendall(b"\\1" + field(b"k") + field(bytes(8 << 20)))
link.sendall((b"\\x0a" + struct.pack("Q", 15) + field(b"k") * 15) * 1000); begin()
while True: link.recv(1 << 20)
""",
    "parked waits of 64 MB each": """
wait = b"\\6" + struct.pack("Q", 8000) + field(b"k" * 8000) * 8000; held = []; begin()
while True: held.append(client()); held[-1].sendall(wait)
""",
}

APPEND = """
import os, sys, time, torch.distributed as dist
own = sys.argv[1] == "own"
store = dist.TCPStore("127.0.0.1", 0 if own else int(os.environ["MASTER_PORT"]), is_master=own)
began = time.perf_counter()
for _ in range(4000): store.append("k", "x" * 1000)
assert len(store.get("k")) == 4000000
print(time.perf_counter() - began)
"""


def latency(name: str) -> float:
    """In milliseconds."""
    blocks = "log file" in name
    flags = ["--nproc=2", "--shutdown-timeout=1", "--log-dir=logs", *["--tee=1:1"] * blocks]
    Path("job.py").write_text(PRELUDE + TROUBLES[name])
    if blocks:  # the preflight puts a FIFO where the log will be
        log = '"$(dirname "$TORCHELASTIC_ERROR_FILE")/../../attempt_0/1"'
        flags.append(f"--preflight-command=mkdir -p {log}; mkfifo {log}/stdout.log; true")
    quiet = subprocess.DEVNULL
    with subprocess.Popen([RANKRUN, *flags, "job.py"], stdout=quiet, stderr=quiet) as job:
        while not (Path("listening").exists() and Path("begun").exists()):
            time.sleep(0.01)
        time.sleep(0.3)
        sent = time.monotonic()
        job.send_signal(signal.SIGTERM)
    return (float(Path("signalled").read_text()) - sent) * 1000


def launch_beside_dead_run(journal_size: int) -> float:
    """In milliseconds. The journal is whole records, of objects that are gone."""
    subprocess.run(
        [RANKRUN, "exec", "sh", "-c", 'cp -a "$(dirname "$RANKRUN_HEARTBEAT")" dead'], check=True
    )
    record = b"\0+ m 0 1 2 3 4 /dev/shm/gone$\0"
    Path("dead/journal").write_bytes(record * (journal_size // len(record)))
    os.rename("dead", "state/run-000000000000")
    began = time.monotonic()
    subprocess.run([RANKRUN, "exec", "true"], check=True, stderr=subprocess.DEVNULL)
    return (time.monotonic() - began) * 1000


def show(name: str, measure: Callable[[], float]) -> None:
    values = []
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            values.append(measure())
            os.chdir("/")
    print(f"{name}: median {statistics.median(values):.3g}, most {max(values):.3g}", flush=True)


def appends(server: str) -> float:
    Path("job.py").write_text(APPEND)
    return float(subprocess.check_output([RANKRUN, "job.py", server], stderr=subprocess.DEVNULL))


if __name__ == "__main__":
    os.environ.update(PYTHON_EXEC=sys.executable, RANKRUN_STATE_DIR="state")
    for trouble in TROUBLES:
        show(f"ms until SIGTERM arrives, with {trouble}", partial(latency, trouble))
    for mib in (1, 256):
        show(
            f"ms for a launch beside a dead run's {mib} MiB",
            partial(launch_beside_dead_run, mib << 20),
        )
    for server in ("launcher", "own"):
        show(f"s for 4,000 appends, {server} store", partial(appends, server))
