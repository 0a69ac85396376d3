"""Nodes come and go while real gloo training runs."""

import json
import os
import signal

import pytest
from harness import JOBS, WORK, lines_of, script, state_of, touch, until
from network import etcd_contents, make_nodes, meeting_flags

QUICK = "last_call_timeout=0,keep_alive_interval=2,keep_alive_max_attempt=3"
MEMBER = """
    place = f"{os.environ['RANKRUN_ATTEMPT']} {os.environ['WORLD_SIZE']}"
    mark(f"log.{os.environ['NODE']}", f"{place} {os.getpid()}")
    wait_for("end")
"""
CHECKS_FOR_OLD_RANKS = """
    for attempt, _, pid in map(str.split, open("log.b") if os.path.exists("log.b") else []):
        if attempt != os.environ["RANKRUN_ATTEMPT"] and os.path.exists(f"/proc/{pid}"):
            mark("two jobs")
"""


def await_training(job, size):
    """Waits until the job has saved two more steps with this many ranks."""
    known = len(lines_of("steps"))
    job.until(lambda: [line.split()[1] for line in lines_of("steps")[known:]][-2:] == [size] * 2)


def await_world(job, size, *nodes):
    """Returns the pids of these nodes' ranks, once they run in one attempt of this size."""

    def latest():
        rows = [(lines_of(f"log.{node.name}") or ["- -"])[-1].split() for node in nodes]
        if all(row[:2] == [rows[0][0], str(size)] and state_of(row[2]) for row in rows):
            return [int(row[2]) for row in rows]

    return job.until(latest, f"a world of {size}")


def expect_unbroken_training(jobs, nodes, restarts=0):
    touch("end")
    assert [job.code for job in jobs] == [0] * len(jobs)
    steps = [int(line.split()[0]) for line in lines_of("steps")]
    assert steps == sorted(set(steps))  # it never went back before its checkpoint
    assert {json.loads(node.report.read_text())["restarts"] for node in nodes} == {restarts}


@pytest.mark.parametrize("backend", ["c10d", "etcd-v2"])
def test_training_grows_shrinks_and_resumes_without_spending_a_restart(backend):
    a, b, c = make_nodes("a", "b", "c")
    command = [*meeting_flags(backend, a, "2:3", QUICK), JOBS / "elastic_training.py"]
    on_a, on_b = a.start(*command), b.start(*command)
    await_training(on_a, "2")
    on_c = c.start(*command)
    await_training(on_a, "3")
    on_b.signal(signal.SIGKILL)
    await_training(on_a, "2")
    assert "lost node 1 (b)" in on_a.err and "lost node 1 (b)" in on_c.err
    on_b = b.start(*command)
    await_training(on_a, "3")
    c.cut_off()
    await_training(on_a, "2")
    on_c.until(lambda: "cut off" in on_c.err)
    on_c.signal(signal.SIGTERM)
    assert on_c.code == 143
    expect_unbroken_training([on_a, on_b], [a, b])


def test_static_training_resumes_after_a_kill_and_a_partition():
    nodes = a, b, c = make_nodes("a", "b", "c")
    flags = [*meeting_flags("static", a, 3, QUICK), "--max-restarts=2"]

    def start(rank):
        return nodes[rank].start(*flags, f"--node-rank={rank}", JOBS / "elastic_training.py")

    jobs = [start(rank) for rank in range(3)]
    await_training(jobs[0], "3")
    jobs[1].signal(signal.SIGKILL)
    jobs[0].until(lambda: "lost node 1 (b)" in jobs[0].err)
    jobs[1] = start(1)
    await_training(jobs[0], "3")
    c.cut_off()
    jobs[0].until(lambda: "lost node 2 (c)" in jobs[0].err)
    c.reconnect()
    await_training(jobs[0], "3")
    expect_unbroken_training(jobs, nodes, restarts=2)


@pytest.mark.parametrize("fault", ["partition", "frozen launcher"])
@pytest.mark.parametrize("backend", ["c10d", "etcd"])
def test_a_node_that_is_out_of_touch_is_dead_before_the_others_go_on(backend, fault):
    a, b = make_nodes("a", "b")
    job = script(CHECKS_FOR_OLD_RANKS + MEMBER)
    command = [*meeting_flags(backend, a, "1:2", QUICK), job]
    on_a = a.start(*command)
    await_world(on_a, 1, a)
    on_b = b.start(*command)
    await_world(on_a, 2, a, b)
    b.cut_off() if fault == "partition" else on_b.signal(signal.SIGSTOP)
    await_world(on_a, 1, a)
    b.reconnect() if fault == "partition" else on_b.signal(signal.SIGCONT)
    await_world(on_a, 2, a, b)
    touch("end")
    assert (on_a.code, on_b.code, lines_of("two jobs")) == (0, 0, [])
    assert json.loads(b.report.read_text())["restarts"] == 0


@pytest.mark.parametrize("backend", ["c10d", "file", "etcd"])
def test_any_node_can_be_stopped_while_min_holds(backend):
    nodes = make_nodes("a", "b", "c", "d")
    command = [*meeting_flags(backend, nodes[0], "2:4", QUICK), script(MEMBER)]
    jobs = [nodes[0].start(*command)]
    jobs[0].until(lambda: "waiting for nodes" in jobs[0].err)
    jobs += [node.start(*command) for node in nodes[1:]]
    for first in (0, 1, 2):
        await_world(jobs[3], 4 - first, *nodes[first:])
        jobs[first].signal(signal.SIGTERM)
        assert jobs[first].code == 143
        assert ("goes on without this node" in jobs[first].err) == (first < 2)
    assert jobs[3].code == 143


@pytest.mark.parametrize("backend", ["c10d", "etcd"])
def test_a_spare_waits_and_takes_a_lost_nodes_place(backend):
    a, b, c, d = make_nodes("a", "b", "c", "d")
    command = [*meeting_flags(backend, a, "1:2", QUICK), script(MEMBER)]
    on_a = a.start(*command)
    await_world(on_a, 1, a)
    on_b = b.start(*command)
    ranks = await_world(on_a, 2, a, b)
    spares = []
    for node in (c, d):
        spares.append(node.start(*command))
        spares[-1].until(lambda: "waits as a spare" in spares[-1].err)
    assert await_world(on_a, 2, a, b) == ranks
    on_b.signal(signal.SIGKILL)
    await_world(on_a, 2, a, c)
    touch("end")
    assert [job.code for job in (on_a, *spares)] == [0, 0, 0]
    assert not lines_of("log.d")


def test_with_etcd_the_job_and_its_counts_outlive_the_first_node():
    a, b, c = make_nodes("a", "b", "c")
    job = script("\n    if ATTEMPT == 0: sys.exit(1)" + MEMBER)
    command = [*meeting_flags("etcd", a, "1:3", QUICK), "--max-restarts=1", job]
    on_a = a.start(*command)
    await_world(on_a, 1, a)
    on_b, on_c = b.start(*command), c.start(*command)
    await_world(on_a, 3, a, b, c)
    on_a.signal(signal.SIGKILL)
    ranks = await_world(on_b, 2, b, c)
    os.kill(ranks[1], signal.SIGKILL)
    for one in (on_b, on_c):
        assert one.code == 137 and "lost node 0 (a)" in one.err and "none left of 1" in one.err
    until(lambda: json.loads(etcd_contents())["count"] == "1")  # the verdict, which expires


@pytest.mark.parametrize("backend", ["c10d", "etcd"])
def test_a_node_that_comes_back_too_late_does_not_run_the_job_again(backend):
    a, b = make_nodes("a", "b")
    command = [*meeting_flags(backend, a, "1:2", QUICK), script(MEMBER)]
    on_a = a.start(*command)
    await_world(on_a, 1, a)
    on_b = b.start(*command)
    await_world(on_a, 2, a, b)
    b.cut_off()
    await_world(on_a, 1, a)
    touch("end")
    assert on_a.code == 0
    b.reconnect()
    assert on_b.code == (0 if backend == "etcd" else 125)
    assert len(lines_of("log.b")) == 1


def test_a_host_that_was_stopped_can_come_back_to_its_job():
    nodes = a, b, c, d = make_nodes("a", "b", "c", "d")
    command = [*meeting_flags("c10d", a, "1:4", QUICK), script(MEMBER)]
    jobs = [node.start(*command) for node in nodes[:3]]
    await_world(jobs[0], 3, a, b, c)
    jobs[0].signal(signal.SIGTERM)
    assert jobs[0].code == 143
    await_world(jobs[1], 2, b, c)
    attempts_before = len(lines_of("log.a"))
    jobs[0] = a.start(*command)
    await_world(jobs[1], 3, a, b, c)
    assert len(lines_of("log.a")) == attempts_before + 1
    jobs.append(d.start(*command))
    await_world(jobs[1], 4, *nodes)
    touch("end")
    assert [job.code for job in jobs] == [0] * 4


def test_a_stopped_host_outlasts_a_peer_that_is_cut_off():
    nodes = a, b, c = make_nodes("a", "b", "c")
    command = [*meeting_flags("c10d", a, "1:3", QUICK), "--shutdown-timeout=1", script(MEMBER)]
    jobs = [node.start(*command) for node in nodes]
    await_world(jobs[0], 3, *nodes)
    b.cut_off()
    jobs[0].signal(signal.SIGTERM)
    await_world(jobs[2], 1, c)
    touch("end")
    assert (jobs[0].code, jobs[2].code) == (143, 0)


def test_a_new_run_in_etcd_owes_nothing_to_one_that_was_killed():
    a, b = make_nodes("a", "b")
    flags = meeting_flags("etcd", a, 2, QUICK)
    killed = [
        node.start(*flags, script("mark(f'up.{os.environ[\"RANK\"]}'); idle()")) for node in (a, b)
    ]
    killed[0].marked("up.0", "up.1")
    for job in killed:
        job.signal(signal.SIGKILL)
    command = [*flags, "--max-restarts=1", script("sys.exit(1 - ATTEMPT)")]
    first = a.start(*command)
    first.until(lambda: "1 of 2 nodes" in first.err)
    assert b.start(*command).code == first.code == 0


def test_below_min_the_job_waits_and_then_ends_on_the_loss():
    a, b = make_nodes("a", "b")
    command = [*meeting_flags("c10d", a, "2:3", QUICK + ",join_timeout=5"), script(MEMBER)]
    on_b, on_a = b.start(*command), a.start(*command)
    await_world(on_a, 2, a, b)
    on_b.signal(signal.SIGKILL)
    assert on_a.code == 125 and "missing: 1 more" in on_a.err
    assert json.loads((WORK / "a.json").read_text())["root_cause"]["kind"] == "node_lost"
