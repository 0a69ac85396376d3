"""Who may join a job, and what others who reach its port can do."""

import base64
import contextlib
import json
import random
import resource
import socket
import struct
import threading

import pytest
from harness import WORK, lines_of, run, script, start, touch, until
from network import SWITCH, etcd_contents, make_nodes, start_etcd, tool

TOKEN = {"RANKRUN_TOKEN": "correct horse battery staple"}
STATIC = ["--nnodes=2", "--master-port=29500"]
PRINTS_ENVIRONMENT = "print(os.environ); mark(f'up.{os.environ[\"RANK\"]}'); wait_for('end')"


def connect(port=29500):
    def attempt():
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))

    return until(attempt)


def frame(message):
    text = json.dumps(message).encode()
    return struct.pack(">I", len(text)) + text


def read_to_end(connection):
    with contextlib.suppress(ConnectionResetError):
        return b"".join(iter(lambda: connection.recv(65536), b""))


def relay(listener, seen):
    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                seen.append(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    while True:
        ends = listener.accept()[0], connect()
        for pair in (ends, ends[::-1]):
            threading.Thread(target=copy, args=pair, daemon=True).start()


def expect_no_token_in(*texts):
    token = TOKEN["RANKRUN_TOKEN"].encode()
    files = [
        path.read_bytes()
        for path in WORK.glob("*")
        if path.suffix in (".stdout", ".stderr", ".json")
    ]
    for text in (*texts, *files):
        assert token not in text and token.hex().encode() not in text


def test_only_those_who_know_the_token_join_and_it_is_never_shown():
    job, seen = script(PRINTS_ENVIRONMENT), []
    listener = socket.create_server(("127.0.0.1", 29501))
    first = start(*STATIC, "--report=a.json", job, env=TOKEN)
    for wrong in ({}, {"RANKRUN_TOKEN": "guess"}):
        assert "RANKRUN_TOKEN" in run(*STATIC, "--node-rank=1", job, env=wrong, expect=125).err
    second = start(*STATIC, "--master-port=29501", "--node-rank=1", job, env=TOKEN)
    run("--dry-run", *STATIC, job, env=TOKEN)
    threading.Thread(target=relay, args=(listener, seen), daemon=True).start()
    touch("end")
    assert (first.code, second.code) == (0, 0)
    assert "refused a launcher at 127.0.0.1" in first.err and seen
    expect_no_token_in(b"".join(seen))


def test_the_token_guards_a_job_in_etcd():
    start_etcd("127.0.0.1")
    command = ["--nnodes=2", "--rdzv-backend=etcd", script(PRINTS_ENVIRONMENT)]
    first = start(*command, env=TOKEN)
    first.until(lambda: "waiting for nodes" in first.err)
    assert "RANKRUN_TOKEN" in run(*command, expect=125).err
    second = start(*command, env=TOKEN)
    first.marked("up.0", "up.1")
    values = [
        base64.b64decode(pair["value"]) for pair in json.loads(etcd_contents("127.0.0.1"))["kvs"]
    ]
    touch("end")
    assert (first.code, second.code) == (0, 0)
    expect_no_token_in(*values)


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_scanners_garbage_and_stalled_peers_are_harmless(backend):
    flags = ["--nnodes=2", f"--rdzv-backend={backend}", "--rdzv-endpoint=127.0.0.1:29500"]
    job = script(PRINTS_ENVIRONMENT)
    first = start(
        *flags, job, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    )
    hello = b"RANKRUN\2" + frame({"job": "none", "nonce": "x"})
    noise = random.Random(5)
    stalled = []

    def harass():
        for bytes_ in (b"", b"R", b"RANKRUN\2\0\0", hello) * 100:
            stalled.append(connect())
            stalled[-1].sendall(bytes_)
        for start_ in (
            b"",
            b"GET / HTTP/1.1\r\n\r\n",
            b"RANKRUN\2",
            b"RANKRUN\2\0\0\0\x10",
            hello,
        ) * 20:
            with connect() as connection, contextlib.suppress(OSError):
                connection.sendall(start_ + noise.randbytes(noise.randrange(20000)))
        with connect() as connection:
            connection.sendall(b"RANKRUN\2\x7f\xff\xff\xff")
            assert not read_to_end(connection)

    harass()
    second = start(*flags, "--node-rank=1", job)
    ranks = first.marked("up.0", "up.1")
    stalled.clear()
    harass()
    touch("end")
    assert (first.code, second.code) == (0, 0)
    assert [int(pid) for pid in lines_of("up.0") + lines_of("up.1")] == ranks


def test_another_version_is_refused_on_both_sides():
    hub = start(*STATIC, script(""))
    with connect() as connection:
        connection.sendall(b"RANKRUN\x09" + frame({}))
        assert read_to_end(connection).startswith(b"RANKRUN\2")
    hub.until(lambda: "speaks protocol 9 and this one 2" in hub.err)

    with socket.create_server(("127.0.0.1", 29501)) as listener:
        node = start(*STATIC, "--master-port=29501", "--node-rank=1", script(""))
        with listener.accept()[0] as connection:
            connection.sendall(b"RANKRUN\x09")
            assert node.code == 125 and "install the same release" in node.err


def test_a_port_that_another_program_has_is_refused_with_its_owner():
    with socket.create_server(("127.0.0.1", 29500)):
        refused = run(*STATIC, "--rdzv-conf=heartbeat_timeout=1", script(""), expect=125)
    assert "port 29500 is in use by" in refused.err


def make_certificate(name, *extra):
    key = [
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-keyout",
        f"{name}.key",
    ]
    tool(
        "openssl",
        "req",
        "-x509",
        *key,
        "-subj",
        f"/O={name}",
        "-out",
        f"{name}.pem",
        *extra,
        capture_output=True,
    )
    (WORK / f"{name}.key").chmod(0o644)


def test_etcd_over_tls_checks_both_sides():
    a, b = make_nodes("a", "b", hosts=f"{SWITCH} etcd impostor")
    make_certificate("ca")
    make_certificate("other")
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key"]
    make_certificate("server", *signed, "-addext", f"subjectAltName=DNS:etcd,IP:{SWITCH}")
    make_certificate("client", *signed)
    files = ["--cert-file=server.pem", "--key-file=server.key", "--trusted-ca-file=ca.pem"]
    start_etcd(SWITCH, *files, "--client-cert-auth", scheme="https")

    def join(node, host, conf):
        meeting = ["--nnodes=2", "--rdzv-backend=etcd-v2", f"--rdzv-endpoint={host}"]
        return node.start(*meeting, f"--rdzv-conf={conf}", script(""))

    own = "ssl_cert=client.pem,ssl_cert_key=client.key"
    for host, conf, status, expected in (
        ("etcd", f"ca_cert=other.pem,{own}", 125, "its certificate is not trusted"),
        ("impostor", f"ca_cert=ca.pem,{own}", 125, "mismatch"),
        ("etcd", "protocol=https,ca_cert=ca.pem,join_timeout=3", 125, "certificate"),
        ("etcd", "join_timeout=1", 125, "protocol=https"),
        ("etcd", "ssl_cert=client.pem,ssl_cert_key=other.key", 2, "other.key"),
        ("etcd", "ca_cert=missing.pem", 2, "cannot read"),
    ):
        refused = join(a, host, conf)
        assert refused.code == status and expected in refused.err
    jobs = [
        join(a, "etcd", f"protocol=https,ca_cert=ca.pem,{own}"),
        join(b, SWITCH, "cacert=ca.pem,cert=client.pem,key=client.key"),
    ]
    assert [job.code for job in jobs] == [0, 0]


def test_a_job_rides_out_a_restart_of_etcd():
    etcd = start_etcd("127.0.0.1")
    flags = [
        "--nnodes=2",
        "--rdzv-backend=etcd",
        "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=60",
    ]
    jobs = [start(*flags, script(PRINTS_ENVIRONMENT)) for _ in range(2)]
    jobs[0].marked("up.0", "up.1")
    etcd.popen.kill()
    etcd.popen.wait()
    touch("end")
    start_etcd("127.0.0.1")
    assert [job.code for job in jobs] == [0, 0]
    assert len(lines_of("up.0")) == 1
