"""How the rendezvous and the store scale, on loopback. Usage: python bench/nodes.py [SECTION...]

Run it with a Python that has PyTorch, on an idle machine, after scripts/build. PyTorch's store
looks up each client's name, so run `store` in `unshare -rn` with `lo` up, where that fails fast.
"""

import json
import os
import resource
import signal
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

RANKRUN = Path(__file__).resolve().parent.parent / "build/rankrun"
RUNS = int(os.environ.get("RUNS", 3))
PYTORCH_STORE = """
import sys, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", int(sys.argv[1]), is_master=True, wait_for_workers=False)
print(flush=True); sys.stdin.read()
"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.1)


def event_times(log: Path, name: str) -> list[float]:
    lines = [line for line in log.read_text().splitlines() if f'"{name}"' in line]
    return [json.loads(line.removeprefix("rankrun: "))["time"] for line in lines]


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def run_job(nodes: int, folder: Path) -> dict[str, float]:
    """Starts the host last, and once every rank runs, kills one."""
    log, pids = folder / "log", folder / "pids"
    flags = [f"--nnodes={nodes}", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    flags += ["--event-log-handler=console", "--no-python", "sh", "-c", "echo $$; exec sleep 999"]

    def launch(number: int, *more: str) -> subprocess.Popen[bytes]:
        # Each has its own run records, as on a machine of its own.
        environment = {**os.environ, "RANKRUN_STATE_DIR": str(folder / str(number))}
        with log.open("a") as err, pids.open("a") as out:
            return subprocess.Popen(
                [RANKRUN, *more, *flags], env=environment, stdout=out, stderr=err
            )

    launchers = [launch(number, "--rdzv-conf=is_host=0") for number in range(1, nodes)]
    wait_until(lambda: log.read_text().count("waiting for") >= nodes - 1)
    began = time.time()
    launchers.append(host := launch(0))
    wait_until(lambda: len(pids.read_text().split()) == nodes)
    host_cpu = cpu_seconds(host.pid)
    time.sleep(2)  # for the new ranks' first samples to pass
    failed = time.time()
    os.kill(int(pids.read_text().split()[-1]), signal.SIGKILL)
    assert {launcher.wait() for launcher in launchers} == {137}
    started = event_times(log, "attempt_started")
    return {
        "first node starts": min(started) - began,
        "last node starts": max(started) - began,
        "host's CPU": host_cpu,
        "failure reaches all": max(event_times(log, "attempt_stopping")) - failed,
        "all have the verdict": max(event_times(log, "job_ended")) - failed,
    }


def rendezvous() -> None:
    for nodes in (4, 16, 64, 256, 1024):
        runs = []
        for _ in range(RUNS):
            with tempfile.TemporaryDirectory() as folder:
                runs.append(run_job(nodes, Path(folder)))
        medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        print(nodes, "nodes:", "; ".join(f"{n} {1000 * s:.0f} ms" for n, s in medians.items()))


@contextmanager
def store_server(whose: str) -> Iterator[tuple[int, int]]:
    """Gives its port and pid."""
    port = free_port()
    command = [sys.executable, "-c", PYTORCH_STORE, str(port)]
    if whose == "rankrun":
        command = [str(RANKRUN), f"--master-port={port}", "--no-python", "sh", "-c", "echo; cat"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as server:
        assert server.stdout is not None
        server.stdout.readline()
        try:
            yield port, server.pid
        finally:
            server.terminate()


def calls_per_second(port: int) -> float:
    import torch.distributed as dist

    client = dist.TCPStore("127.0.0.1", port)
    began = time.perf_counter()
    for number in range(10000):
        client.set(f"key{number}", "x" * 128)
        client.get(f"key{number}")
        client.add("count", 1)
    return 30000 / (time.perf_counter() - began)


def seconds_for_barrier(port: int, clients: int = 10000) -> float:
    """They connect, shake hands and enter one barrier, in PyTorch's wire format."""
    request = struct.pack("=BIBQ2sq", 0, 0x3C85F7CE, 18, 2, b"/b", clients)
    began = time.perf_counter()
    with ExitStack() as stack:
        connections = []
        for _ in range(clients):
            connections.append(connection := stack.enter_context(socket.socket()))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):  # a server may stall
                connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 20, 0))
            connection.connect(("127.0.0.1", port))
            connection.sendall(request)
        assert all(connection.recv(1) == b"\0" for connection in connections)
        return time.perf_counter() - began


def store() -> None:
    results: dict[tuple[str, str], list[float]] = {}
    for _ in range(2 * RUNS + 1):
        for whose in ("rankrun", "PyTorch"):
            with store_server(whose) as (port, pid):
                for measure in (calls_per_second, seconds_for_barrier):
                    before = cpu_seconds(pid)
                    try:
                        value = measure(port)
                    except BlockingIOError:
                        print(f"{whose}'s store stalled, and that run is left out")
                        continue
                    cpu = cpu_seconds(pid) - before
                    results.setdefault((measure.__name__, whose), []).append(value)
                    results.setdefault((f"{measure.__name__}, server's CPU", whose), []).append(cpu)
    for (name, whose), values in sorted(results.items()):
        spread = f"{min(values):.3f} to {max(values):.3f}"
        print(f"{name}, {whose}: {statistics.median(values):.3f} ({spread})")


SECTIONS: dict[str, Callable[[], None]] = {"rendezvous": rendezvous, "store": store}

if __name__ == "__main__":
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
