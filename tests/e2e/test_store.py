import contextlib
import os
import signal
import socket
import struct

import pytest
from harness import (
    JOBS,
    OLD_PYTHON,
    PYTHON,
    Process,
    assert_peak_rss_below,
    lines_of,
    run,
    script,
    start,
    touch,
)

HANDSHAKE = struct.pack("<BI", 0, 0x3C85F7CE)
HOST = "mark('port', os.environ['MASTER_PORT']); wait_for('go')"


def field(data):
    return struct.pack("<Q", len(data)) + data


def connect(port, first=b""):
    client = socket.create_connection(("127.0.0.1", port), timeout=120)
    client.sendall(first)
    return client


def answers_ping(client):
    client.sendall(b"\x0dping")
    return client.recv(4) == b"ping"


def was_dropped(client):
    try:
        return client.recv(1) == b""
    except ConnectionResetError:
        return True


@pytest.mark.parametrize("python", [PYTHON, OLD_PYTHON], ids=["2.14", "2.1"])
def test_it_answers_as_pytorchs_own_server_does(python):
    theirs = Process(python, JOBS / "store_calls.py", "own")
    ours = run(JOBS / "store_calls.py", "launcher", env={"PYTHON_EXEC": python})
    assert theirs.code == 0
    assert ours.out == theirs.out and "get b'here'" in ours.out


def test_a_delete_of_torch_2_0_is_understood():
    job = start(script(HOST))
    client = connect(*job.marked("port"), b"\x00" + field(b"/k") + field(b"v"))
    for deleted in (1, 0):
        client.sendall(b"\x08" + field(b"/k"))
        assert client.recv(8) == struct.pack("<q", deleted)


@pytest.mark.parametrize(
    "garbage",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        b"\x00\xef\xbe\xad\xde",
        HANDSHAKE + b"\x63",
        HANDSHAKE + b"\x01" + struct.pack("<Q", 1 << 62),
        HANDSHAKE + b"\x01" + field(b"k") + struct.pack("<Q", (8 << 20) + 1),
        HANDSHAKE + b"\x06" + struct.pack("<Q", 131073),
        HANDSHAKE + b"\x01" + field(b"k") + field(b"text") + b"\x04" + field(b"k") + bytes(8),
    ],
    ids=["http", "magic", "opcode", "key", "value", "count", "add to text"],
)
def test_a_bad_request_costs_only_its_connection(garbage):
    job = start(script(HOST))
    (port,) = job.marked("port")
    good, stalled = connect(port, HANDSHAKE), connect(port, HANDSHAKE + b"\x01\x05")
    assert was_dropped(connect(port, garbage))
    assert answers_ping(good)
    stalled.close()
    touch("go")
    assert job.code == 0
    assert ("the store dropped a client" in job.err) == garbage.startswith(HANDSHAKE)


def test_a_client_that_reads_slowly_gets_everything_and_costs_no_memory():
    job = start(script(HOST))
    (port,) = job.marked("port")
    value = os.urandom(1 << 20)
    slow = connect(port, HANDSHAKE + b"\x01" + field(b"k") + field(value))
    slow.sendall((b"\x03" + field(b"k")) * 300)
    assert answers_ping(connect(port, HANDSHAKE))
    replies = slow.makefile("rb")
    assert all(replies.read(8 + len(value)) == field(value) for _ in range(300))
    assert_peak_rss_below(job.pid, 40)


def test_twenty_default_launches_at_once():
    jobs = [start("--nproc=2", script(HOST)) for _ in range(20)]
    jobs[0].until(lambda: len(lines_of("port")) == 40)
    touch("go")
    assert [job.code for job in jobs] == [0] * 20
    assert len(set(lines_of("port"))) == 20


def test_a_busy_port_fails_at_once_and_names_its_owner():
    owner = start("--master-port=29500", script(HOST))
    owner.marked("port")
    job = run("--master-port=29500", script("ready()"), expect=125)
    assert "port 29500 is in use by rankrun" in job.err and f"(pid {owner.pid})" in job.err
    assert not lines_of("ready.0")


def test_an_append_costs_only_its_own_bytes():
    """Were the value copied each time, this would take hours."""
    job = start(script(HOST))
    client = connect(job.marked("port")[0], HANDSHAKE)
    client.sendall((b"\x09" + field(b"k") + field(bytes(8 << 20))) * 12)
    client.sendall((b"\x09" + field(b"k") + field(b"y")) * 200_000)
    assert answers_ping(client)
    job.signal(signal.SIGTERM)
    assert job.code == 143


def test_parked_waits_count_against_the_limit():
    job = start(script(HOST))
    wait = b"\x06" + struct.pack("<Q", 8000) + field(b"k" * 8000) * 8000
    clients = []
    for _ in range(20):
        with contextlib.suppress(ConnectionError):
            clients.append(connect(job.marked("port")[0], HANDSHAKE + wait))
            answers_ping(clients[-1])
    job.until(lambda: "over 1.0 GiB" in job.err)
    assert answers_ping(clients[0])
    assert_peak_rss_below(job.pid, 1250)
