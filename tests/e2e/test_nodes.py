"""One job on several nodes: how they meet, and that they end as one."""

import json
import signal

import pytest
from harness import (
    PYTHON,
    RANKRUN,
    TORCHRUN,
    WORK,
    lines_of,
    run,
    script,
    start,
    survivors,
    touch,
    until,
)
from network import make_nodes, meeting_flags

BACKENDS = ["static", "c10d", "file", "etcd"]
SHOW = """
    import json
    print(json.dumps(dict(os.environ)))
"""
IDLE = "mark(f'up.{os.environ[\"RANK\"]}'); idle()"


def start_all(nodes, flags, *command):
    return [node.start(*flags, f"--node-rank={n}", *command) for n, node in enumerate(nodes)]


def variables(job):
    assert job.code == 0
    return sorted(map(json.loads, job.out.splitlines()), key=lambda seen: int(seen["RANK"]))


def report_of(node):
    return json.loads(node.report.read_text())


@pytest.mark.parametrize("backend", BACKENDS)
def test_uneven_nodes_and_roles_get_torchruns_numbers(backend):
    nodes = make_nodes("a", "b", "c")
    flags = [*meeting_flags(backend, nodes[0], 3), "--tee=1", "--log-line-prefix-template= "]
    shapes = [("tr", 2), ("ps", 1), ("tr", 3)]
    jobs = [
        node.start(*flags, f"--node-rank={n}", f"--role={role}", f"--nproc={size}", script(SHOW))
        for n, (node, (role, size)) in reversed(list(enumerate(zip(nodes, shapes, strict=True))))
    ]
    ranks = [seen for job in reversed(jobs) for seen in variables(job)]
    names = ["RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_WORLD_SIZE"]
    assert ["".join(seen[name] for name in names) for seen in ranks] == [
        *("00005", "11015", "20101", "30225", "41235", "52245")
    ]
    shared = ["WORLD_SIZE", "GROUP_WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"]
    assert {tuple(seen[name] for name in shared) for seen in ranks} == {
        ("6", "3", "10.7.0.1", "job")
    }
    assert len({seen["MASTER_PORT"] for seen in ranks}) == 1
    assert not survivors() or backend == "etcd"


@pytest.mark.parametrize("endpoint", ["alias", "head", "10.7.0.3:1234", "[fd07::3]:1234"])
def test_the_endpoints_node_hosts_and_is_advertised_by_address(endpoint):
    nodes = make_nodes("node66", "node7", "head", hosts="10.7.0.3 alias head")
    if endpoint == "head":  # as Debian has it, on that node alone
        (WORK / "own_hosts").write_text("127.0.1.1 head\n")
    flags = ["--nnodes=3", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", script(SHOW)]
    jobs = [
        node.start(*flags, hosts=WORK / "own_hosts" if node.name == endpoint else None)
        for node in nodes
    ]
    seen = [variables(job)[0] for job in jobs]
    assert [one["RANK"] for one in seen] == ["2", "1", "0"]
    # Node 0 reaches itself by its name, which is better than an IPv6 address.
    wanted = ["fd07::3", "fd07::3", "head"] if "fd07" in endpoint else ["10.7.0.3"] * 3
    assert [one["MASTER_ADDR"] for one in seen] == wanted


@pytest.mark.parametrize("store_host", ["launcher", "rank0"])
def test_static_needs_only_its_one_port_and_each_attempt_gets_an_empty_store(store_host):
    nodes = make_nodes("a", "b")
    only_that_port = "type filter hook input priority 0; iifname eth0 tcp dport != 29500 drop;"
    nodes[0].tool("nft", f"table inet wall {{ chain input {{ {only_that_port} }}; }}")
    job = script("""
        import torch.distributed as dist
        store, rank, size = next(dist.rendezvous("env://"))
        assert store.add(f"visits.{rank}", 1) == 1
        store.wait(["visits.0", "visits.1"])
        mark(f"met.{ATTEMPT}.{rank}")
        wait_for(f"met.{ATTEMPT}.0", f"met.{ATTEMPT}.1")
        sys.exit(3 if ATTEMPT == 0 and rank == 1 else 0)
    """)
    flags = [
        "--nnodes=2",
        "--master-addr=fd07::1",
        "--max-restarts=1",
        f"--store-host={store_host}",
    ]
    assert [one.code for one in start_all(nodes, flags, job)] == [0, 0]
    assert [report_of(node)["restarts"] for node in nodes] == [1, 1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_node_restarts_together_and_tells_the_same_cause(backend):
    nodes = make_nodes("a", "b", "c")
    job = script("""
        rank = os.environ["RANK"]
        print("attempt", ATTEMPT)
        mark(f"up.{ATTEMPT}.{rank}")
        wait_for(*(f"up.{ATTEMPT}.{other}" for other in range(6)))
        if rank == "0":
            mark(f"victim.{ATTEMPT}")
            raise RuntimeError("Connection closed by peer")
        if rank == ("2", "5")[ATTEMPT]:
            wait_for(f"victim.{ATTEMPT}")
            try:
                raise ValueError(f"a bad batch in rank {rank}")
            except ValueError:
                sys.exit(41 + ATTEMPT)
        idle()
    """)
    flags = [
        *meeting_flags(backend, nodes[0], 3),
        "--nproc=2",
        "--max-restarts=1",
        "-r1",
        "--log-dir=logs",
    ]
    jobs = start_all(nodes, flags, job)
    assert [one.code for one in jobs] == [42] * 3
    reports = [report_of(node) for node in nodes]
    for one, report in zip(jobs, reports, strict=True):
        assert "rank 2 (b, pid" in one.err and "rank 5 (c, pid" in one.err
        assert "ValueError: a bad batch in rank 5" in one.err
        assert report["root_cause"] == reports[0]["root_cause"]
        assert [attempt["cause"]["rank"] for attempt in report["history"]] == [2, 5]
        assert (report["attempts"], report["restarts"]) == (2, 1)
    assert [rank["rank"] for rank in reports[1]["ranks"]] == [2, 3]
    for attempt in (0, 1):
        logs = WORK.glob(f"logs/*/attempt_{attempt}/*/stdout.log")
        assert [log.read_text() for log in logs] == [f"attempt {attempt}\n"] * 6


@pytest.mark.parametrize("backend", ["static", "etcd"])
def test_a_recycle_and_a_breach_on_one_node_reach_all(backend):
    nodes = make_nodes("a", "b")
    job = script("""
        rank, attempt = os.environ["RANK"], os.environ["RANKRUN_ATTEMPT"]
        if attempt == "0":
            signal.signal(signal.SIGUSR1, lambda *_: (mark(f"saved.{rank}"), os._exit(0)))
        else:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        mark(f"up.{attempt}.{rank}")
        wait_for(f"up.{attempt}.0")
        grow(up_to=120 if attempt == "0" else 400) if rank == "1" else idle()
    """)
    flags = [*meeting_flags(backend, nodes[0], 2), "--max-rss=200M", "--recycle-at=50%"]
    assert [one.code for one in start_all(nodes, flags, job)] == [137, 137]
    assert lines_of("saved.0") and lines_of("saved.1")
    for report in map(report_of, nodes):
        assert (report["recycles"], report["restarts"]) == (1, 0)
        assert (report["root_cause"]["kind"], report["root_cause"]["host"]) == ("rss_budget", "b")


def test_the_stores_host_stays_until_the_last_node_is_done():
    nodes = make_nodes("a", "b")
    job = script("""
        if os.environ["RANK"] == "0":
            sys.exit(mark("first"))
        wait_for("first")
        wait_until(lambda: not os.path.exists(f"/proc/{open('first').read().strip()}"))
        import torch.distributed as dist
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        sys.exit(store.add("late", 9))
    """)
    assert [one.code for one in start_all(nodes, meeting_flags("c10d", nodes[0], 2), job)] == [9, 9]


@pytest.mark.parametrize("stopped", [0, 1])
@pytest.mark.parametrize("backend", ["static", "etcd"])
def test_stopping_a_node_that_the_job_needs_stops_all(backend, stopped):
    nodes = make_nodes("a", "b")
    jobs = start_all(
        nodes, [*meeting_flags(backend, nodes[0], 2), "--max-restarts=3"], script(IDLE)
    )
    jobs[0].marked("up.0", "up.1")
    jobs[stopped].signal(signal.SIGTERM)
    for job in jobs:
        assert job.code == 143 and f"was stopped by SIGTERM on {nodes[stopped].name}" in job.err


@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_node_is_the_cause_on_the_others(killed):
    nodes = make_nodes("a", "b", "c")
    jobs = start_all(nodes, meeting_flags("static", nodes[0], 3), script(IDLE))
    jobs[0].marked("up.0", "up.1", "up.2")
    jobs[killed].signal(signal.SIGKILL)
    for other in {0, 1, 2} - {killed}:
        assert jobs[other].code == 125
        cause = report_of(nodes[other])["root_cause"]
        assert (cause["kind"], cause["host"]) == ("node_lost", nodes[killed].name)
    until(lambda: not survivors())


def test_a_fixed_job_spends_a_restart_to_wait_for_a_replacement():
    nodes = make_nodes("a", "b", "c")
    flags = [*meeting_flags("static", nodes[0], 2), "--max-restarts=1"]
    job = script(f"if ATTEMPT == 0: {IDLE}")
    first, second = start_all(nodes[:2], flags, job)
    first.marked("up.0", "up.1")
    second.signal(signal.SIGKILL)
    assert nodes[2].start(*flags, "--node-rank=1", job).code == first.code == 0
    assert report_of(nodes[2])["restarts"] == 1


@pytest.mark.parametrize("backend", ["static", "c10d", "etcd"])
def test_misfits_are_refused_and_the_job_waits_for_the_right_node(backend):
    nodes = make_nodes("a", "b", "c")
    flags, job = meeting_flags(backend, nodes[0], 2), script("")
    first = nodes[0].start(*flags, "--node-rank=0", job)
    first.until(lambda: "1 of 2 nodes has joined (a); missing: node rank 1" in first.err)
    for misfit, expected in (
        *[(["--node-rank=0"], "node rank 0 is taken by a")] * (backend == "static"),
        (["--nnodes=3", "--node-rank=2"], "it has --nnodes 3 and the job has 2"),
    ):
        refused = nodes[2].start(*flags, *misfit, job)
        assert refused.code == 125 and expected in refused.err
        first.until(lambda expected=expected: expected in first.err)
    assert nodes[1].start(*flags, "--node-rank=1", job).code == first.code == 0


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_the_first_node_may_call_itself_localhost(backend):
    jobs = [
        node.start(
            "--nnodes=2",
            f"--node-rank={n}",
            f"--rdzv-backend={backend}",
            f"--rdzv-endpoint={host}:29500",
            script(SHOW),
        )
        for n, (node, host) in enumerate(
            zip(make_nodes("a", "b"), ["localhost", "10.7.0.1"], strict=True)
        )
    ]
    assert variables(jobs[1])[0]["MASTER_ADDR"] == "10.7.0.1" and jobs[0].code == 0


def test_a_second_node_0_on_the_same_machine_is_refused():
    flags = ["--nnodes=2", "--master-port=29777", script("")]
    first = start(*flags)
    first.until(lambda: "waiting for nodes" in first.err)
    assert "node rank 0 is taken" in run(*flags, expect=125).err


@pytest.mark.parametrize("node_rank", [0, 1])
@pytest.mark.parametrize("backend", ["static", "etcd"])
def test_waiting_is_told_and_can_be_interrupted(backend, node_rank):
    flags = ["--nnodes=2", f"--node-rank={node_rank}", f"--rdzv-backend={backend}"]
    job = start(*flags, "--rdzv-endpoint=127.0.0.1:29500", script(""))
    job.until(lambda: "waiting for" in job.err)
    job.signal(signal.SIGINT)
    assert job.code == 130


def test_waiting_ends_on_every_node_with_who_is_missing():
    flags = ["--nnodes=4", "--rdzv-conf=timeout=3", script("")]
    for job in [start(f"--node-rank={rank}", *flags) for rank in (2, 0)]:
        assert job.code == 125 and "gave up" in job.err
    assert "missing: node ranks 1,3" in job.err


def test_two_jobs_share_an_endpoint_and_the_first_ends_alone():
    nodes = make_nodes("a", "b", "c")
    job = script("""
        name = os.environ["TORCHELASTIC_RUN_ID"]
        mark(f"up.{name}.{os.environ['WORLD_SIZE']}.{os.environ['RANK']}")
        wait_for(f"end.{name}")
    """)
    flags = ["--rdzv-backend=c10d", "--rdzv-endpoint=10.7.0.1", "--rdzv-conf=last_call_timeout=0"]
    first = [node.start(*flags, "--rdzv-id=one", "--nnodes=2", job) for node in nodes[:2]]
    first[0].marked("up.one.2.0")
    second = [node.start(*flags, "--rdzv-id=two", "--nnodes=2:3", job) for node in nodes[:2]]
    second[0].marked("up.two.2.0", "up.two.2.1")
    touch("end.one")
    assert [one.code for one in first] == [0, 0]
    second.append(nodes[2].start(*flags, "--rdzv-id=two", "--nnodes=2:3", job))
    second[0].marked("up.two.3.2")
    touch("end.two")
    assert [one.code for one in second] == [0, 0, 0]
    assert len(lines_of("up.two.2.0")) == 1


@pytest.mark.parametrize("backend", ["static", "c10d", "etcd"])
def test_the_same_command_can_be_run_again_at_once(backend):
    nodes = make_nodes("a", "b")
    loop = 'for run in 1 2 3 4 5; do "$@" || exit; done'
    flags = [*meeting_flags(backend, nodes[0], 2), "--no-python"]
    jobs = [
        node.process(
            "/bin/sh", "-c", loop, "sh", RANKRUN, *flags, f"--node-rank={n}", "echo", "ran"
        )
        for n, node in enumerate(nodes)
    ]
    assert [(job.code, job.out) for job in jobs] == [(0, "ran\n" * 5)] * 2


def test_ranks_that_keep_the_others_waiting_are_named():
    nodes = make_nodes("a", "b")
    job = script("""
        import torch.distributed as dist
        if os.environ["RANK"] == "2":
            wait_for("go")
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
    """)
    flags = [*meeting_flags("c10d", nodes[0], 2), "--nproc=2", "--arrival-warning=1"]
    jobs = start_all(nodes, flags, job)
    for one in jobs:
        one.until(lambda one=one: "missing  rank 2 (b)\n" in one.err)
    touch("go")
    assert [one.code for one in jobs] == [0, 0]


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_a_real_torchrun_is_told_apart(backend):
    nodes = make_nodes("a", "b", hosts="10.7.0.2 b")
    flags = meeting_flags(backend, nodes[0], 2, "read_timeout=900")
    ours = nodes[0].start(*flags, script(""))
    nodes[1].process(PYTHON, TORCHRUN, *flags, "--node-rank=1", script(""))
    ours.until(lambda: "refused 10.7.0.2" in ours.err and "run rankrun on every node" in ours.err)
