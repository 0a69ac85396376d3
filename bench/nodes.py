"""How the rendezvous and the store scale, on loopback. Usage: python bench/nodes.py [SECTION...]

Run it with a Python that has PyTorch, on an idle machine, after scripts/build. PyTorch's store
looks up each client's name, so run `store` in `unshare -rn` with `lo` up, where that fails fast.
"""

import json
import math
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


def operations_of(port: int) -> dict[str, Callable[[str], object]]:
    import torch.distributed as dist

    client, value = dist.TCPStore("127.0.0.1", port), "x" * 128

    def answered(send: Callable[[str], object]) -> Callable[[str], object]:
        """These get no reply, so a request that does has to follow."""
        return lambda key: (send(key), client.num_keys())

    return {
        "set": answered(lambda key: client.set(key, value)),
        "get": client.get,
        "wait": lambda key: client.wait([key]),
        "check": lambda key: client.check([key]),
        "compare_set": lambda key: client.compare_set(key, value, value),
        "append": answered(lambda key: client.append(key, value)),
        "multi_set": answered(lambda key: client.multi_set([key, key + "+"], [value, value])),
        "multi_get": lambda key: client.multi_get([key, key + "+"]),
        "add": lambda _: client.add("count", 1),
        "delete_key": client.delete_key,
        "queue_push": answered(lambda _: client.queue_push("queue", value)),
        "queue_pop": lambda _: client.queue_pop("queue"),
    }


def microseconds_for(operation: Callable[[str], object]) -> float:
    began = time.perf_counter()
    for number in range(200):
        operation(f"key{number}")
    return (time.perf_counter() - began) / 200 * 1e6


def seconds_for_barrier(port: int, clients: int = 10000) -> float:
    """They connect, shake hands and enter one barrier, in PyTorch's wire format."""
    request = struct.pack("=BIBQ2sq", 0, 0x3C85F7CE, 18, 2, b"/b", clients)
    began = time.perf_counter()
    with ExitStack() as stack:
        connections = []
        for _ in range(clients):
            connections.append(connection := stack.enter_context(socket.socket()))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.connect(("127.0.0.1", port))
            connection.sendall(request)
        assert all(connection.recv(1) == b"\0" for connection in connections)
        return time.perf_counter() - began


def print_pairs(title: str, pairs: list[tuple[float, float]]) -> None:
    logs = [math.log(ours / theirs) for ours, theirs in pairs]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    error = statistics.stdev(logs) / len(logs) ** 0.5
    print(
        f"{title}: rankrun {ours:.3g}, PyTorch {theirs:.3g}; "
        f"{math.expm1(statistics.mean(logs)):+.1%}, standard error {error:.1%}"
    )


def store() -> None:
    """Many short turns, in alternating order."""
    times: dict[str, list[tuple[float, float]]] = {}
    with store_server("rankrun") as ours, store_server("PyTorch") as theirs:
        clients = [operations_of(port) for port, _ in (ours, theirs)]
        for turn in range(60):
            order = (0, 1) if turn % 2 else (1, 0)
            for name in clients[0]:
                took = {at: microseconds_for(clients[at][name]) for at in order}
                times.setdefault(name, []).append((took[0], took[1]))
    for name, pairs in times.items():
        print_pairs(f"{name}, us", pairs)


def barrier() -> None:
    def once(whose: str) -> tuple[float, float]:
        with store_server(whose) as (port, pid):
            before = cpu_seconds(pid)
            signal.alarm(10)  # PyTorch's sometimes stops accepting
            try:
                return seconds_for_barrier(port), cpu_seconds(pid) - before
            finally:
                signal.alarm(0)

    def give_up(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    turns = []
    for _ in range(10):
        try:
            turns.append((once("rankrun"), once("PyTorch")))
        except TimeoutError:
            print("a store stalled, and that turn is left out")
    for at, title in enumerate(("10,000 clients, s", "the server's CPU time for them, s")):
        print_pairs(title, [(ours[at], theirs[at]) for ours, theirs in turns])


SECTIONS: dict[str, Callable[[], None]] = {
    section.__name__: section for section in (rendezvous, store, barrier)
}

if __name__ == "__main__":
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
