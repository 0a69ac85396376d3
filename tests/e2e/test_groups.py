"""Process groups that never form."""

import signal

import pytest
from harness import OLD_PYTHON, PYTHON, WORK, run, script, start
from network import make_nodes

IMPORTS = """
from datetime import timedelta
import torch.distributed as dist
mark(f"imported.{os.environ['RANK']}"); wait_for("imported.0", "imported.1")
def join(seconds=3, **how):
    dist.init_process_group("gloo", timeout=timedelta(seconds=seconds), **how)
"""


def on_two_nodes(source, names_are_loopback=False):
    nodes = make_nodes("a", "b")
    flags = ["--nnodes=2", f"--master-addr={nodes[0].address}", script(IMPORTS + source)]
    (WORK / "loopback").write_text("127.0.1.1 a b\n")
    options = {"hosts": WORK / "loopback", "env": {"GLOO_SOCKET_IFNAME": None}}
    return [
        node.start(f"--node-rank={rank}", *flags, **(options if names_are_loopback else {}))
        for rank, node in enumerate(nodes)
    ]


@pytest.mark.parametrize("python", [PYTHON, OLD_PYTHON])
def test_a_script_that_sets_its_own_port_runs(python):
    source = "os.environ.update(MASTER_ADDR='localhost', MASTER_PORT='23777'); join(99)"
    job = run("--nproc=2", script(IMPORTS + source), env={"PYTHON_EXEC": python})
    assert "dials port 23777" in job.err


def test_two_ranks_with_one_number_are_named_while_they_wait():
    jobs = on_two_nodes("join(999, rank=RANK, world_size=2)")
    for job in jobs:
        job.until(lambda job=job: "ranks 0-1 gave init_process_group the same rank, 0" in job.err)
    assert "LOCAL_RANK" in jobs[0].err
    jobs[0].signal(signal.SIGTERM)
    assert [job.code for job in jobs] == [143, 143]


def test_a_host_name_that_maps_to_loopback_is_named():
    jobs = on_two_nodes("join(9)", names_are_loopback=True)
    for job in jobs:
        assert job.code == 1 and "loopback address 127.0.1.1" in job.err
        assert "GLOO_SOCKET_IFNAME" in job.err and "victim" not in job.err


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("join(world_size=3, rank=RANK)", "a world_size of 3, but the job has 2 ranks"),
        ("idle() if RANK else join()", "rank 1 did not come to init_process_group"),
        ("os.environ['MASTER_ADDR'] = '10.1.2.3'; join(1)", "10.1.2.3, which is no node of this"),
    ],
)
def test_a_group_that_never_forms_is_explained(source, wanted):
    job = start("--nproc=2", script(IMPORTS + source))
    assert job.code == 1 and wanted in job.err and "victim" not in job.err
    assert "\n  ranks    rank" in job.err


def test_a_master_address_that_is_no_nodes_is_named_by_node_0():
    node = make_nodes("a")[0]
    flags = ["--nnodes=2", "--node-rank=0", "--master-addr=10.7.0.99", "--rdzv-conf=join_timeout=2"]
    job = node.start(*flags, script(""))
    assert job.code == 125 and "10.7.0.99 is no address of this one" in job.err
    assert f"such as {node.address}" in job.err
