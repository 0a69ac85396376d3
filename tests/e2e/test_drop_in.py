"""Odd command lines and networks on which torchrun runs a job, and so rankrun must."""

import os
import socket
from pathlib import Path

import pytest
from harness import (
    PYTHON,
    ROOT,
    SANITIZED,
    TORCHRUN,
    UID,
    WORK,
    Process,
    leftovers,
    lines_of,
    run,
    script,
)
from network import SWITCH, make_nodes, meeting_flags, start_etcd, tool

C10D = "--rdzv-backend=c10d --rdzv-endpoint=localhost:29455"
ODD_LINES = [
    ("--rdzv_endpoint=", "--rdzv-endpoint is empty"),
    ("--rdzv-id= --log-dir= --local-addr=", "--log-dir is empty"),
    ("--master-addr=", "--master-addr is empty"),
    ("--node-rank=3", "--node-rank 3 is impossible"),
    (f"{C10D} --node-rank=3 --master-addr=a:1 --master-port=70000", "does not need it"),
    (f"{C10D} --node-rank=-1", "does not need it"),
    ("--standalone --rdzv-backend=zookeeper", "does not need it"),
    (f"{C10D} --nnodes=1:2 --rdzv-conf='join_timeout=5,last_call_timeout=1,timeout=5'", ""),
    (f"{C10D} --rdzv-conf=join_timout=5,timeout=soon", "did you mean join_timeout?"),
    ("--master-port=29501 --rdzv-conf=is_host=perhaps", "is_host is ignored"),
    ("--signals-to-handle=SIGTREM,SIGINT", "did you mean SIGTERM?"),
    ("--local-ranks-filter=5", "hides every rank"),
    ("--local-ranks-filter=-1", ""),
    ("--max-restarts=2147483647 --shutdown-timeout=99999999", ""),
    (f"{C10D} --nnodes=1:1000000 --rdzv-conf=last_call_timeout=1,join_timeout=999999999", ""),
]
MEET_BY_URL = """
    import torch.distributed as dist
    address, port, rank = (os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT", "RANK"))
    dist.init_process_group("gloo", f"tcp://{address}:{port}", rank=int(rank), world_size=2)
    dist.barrier()
    mark("met", address)
"""


@pytest.mark.parametrize(("line", "warning"), ODD_LINES)
def test_an_odd_line_runs_with_at_most_a_warning(line, warning):
    flags = [*line.split(), "--no-python", "touch"]
    assert warning in run(*flags, "ours").err and Path("ours").exists()
    if "'" not in line:  # torchrun would take the first key for another, and wait for 30 s
        assert Process(PYTHON, TORCHRUN, *flags, "theirs").code == 0


def test_a_real_logs_plug_in_is_passed_over():
    (WORK / "mine-1.dist-info").mkdir()
    (WORK / "mine-1.dist-info/entry_points.txt").write_text("[torchrun.logs_specs]\nmine = a:B\n")
    assert "is ignored" in run("--logs-specs=mine", script(""), env={"PYTHONPATH": WORK}).err


def test_a_script_may_exist_only_where_python_exec_leads():
    (WORK / "inside").mkdir()
    script("print('ran')", "inside/train.py")
    (WORK / "enter").write_text(f'#!/bin/sh\ncd inside && exec {PYTHON} "$@"\n')
    (WORK / "enter").chmod(0o755)
    assert run("train.py", env={"PYTHON_EXEC": WORK / "enter"}).out == "ran\n"


@pytest.mark.parametrize("backend", ["c10d", "etcd"])
@pytest.mark.parametrize("node_rank", [0, 7])
def test_every_node_may_have_the_same_node_rank(backend, node_rank):
    nodes = make_nodes("a", "b")
    flags = [*meeting_flags(backend, nodes[0], 2), f"--node_rank={node_rank}"]
    jobs = [node.start(*flags, script("mark('ranks', os.environ['RANK'])")) for node in nodes]
    assert [job.code for job in jobs] == [0, 0] and sorted(lines_of("ranks")) == ["0", "1"]


def test_the_timeout_that_c10d_ignores_does_not_shorten_the_wait():
    a, b = make_nodes("a", "b")
    flags = [*meeting_flags("c10d", a, 2, "timeout=1"), script("")]
    first = a.start(*flags)
    first.until(lambda: "waiting for nodes" in first.err)
    assert b.start(*flags).code == first.code == 0


@pytest.mark.parametrize(
    ("backend", "endpoint", "master"), [("c10d", "head", "head"), ("etcd", "[fd07::254]", "a")]
)
def test_master_addr_is_a_name_on_an_ipv6_cluster(backend, endpoint, master):
    nodes = make_nodes("a", "b", hosts="fd07::1 a head\nfd07::2 b")
    if backend == "etcd":
        tool("ip", "addr", "add", "fd07::254/64", "dev", "br0", "nodad")
        start_etcd(endpoint)
    flags = ["--nnodes=2", f"--rdzv-backend={backend}", f"--rdzv-endpoint={endpoint}"]
    jobs = [node.start(*flags, script(MEET_BY_URL)) for node in nodes]
    assert [job.code for job in jobs] == [0, 0] and lines_of("met") == [master] * 2


@pytest.mark.parametrize("flags", [[], ["--master-port=29533"]])
def test_one_nodes_store_serves_all_its_addresses_and_no_other_machine(flags):
    (node,) = make_nodes("a")
    source = f"""
        import socket
        for host in "127.0.0.1", "127.0.1.1", "::1", "{node.address}", "{node.address6}":
            with socket.create_connection((host, int(os.environ["MASTER_PORT"]))) as store:
                store.sendall(b"\\0\\xce\\xf7\\x85\\x3c\\x0dping")
                assert store.recv(4) == b"ping"
        mark("port", os.environ["MASTER_PORT"]); idle()
    """
    (port,) = node.start(*flags, script(source)).marked("port")
    with socket.create_connection((node.address, port), 480, (SWITCH, 0)) as outsider:
        assert outsider.recv(1) == b""


def test_the_state_folder_may_come_from_a_plain_mkdir():
    (WORK / "state").mkdir(0o755)
    os.chown(WORK / "state", UID, -1)
    leak = script("import _posixshmem; _posixshmem.shm_open('/leak', os.O_CREAT)")
    assert run(leak, env={"RANKRUN_STATE_DIR": "state"}).err == "" and not leftovers()


@pytest.mark.skipif(SANITIZED, reason="a sanitizer is an allocator too")
def test_a_job_runs_under_a_preloaded_jemalloc():
    allocator = ROOT / ".deps/python3.8/lib/libjemalloc.so"
    source = script("print('jemalloc' in open('/proc/self/maps').read())")
    assert run("--nproc=2", source, env={"LD_PRELOAD": allocator}).out.count("True") == 2
