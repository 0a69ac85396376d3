"""A c10d host hands its job over, and is started again while it is cut off."""

import signal

from harness import lines_of, script, state_of, touch
from network import make_nodes, meeting_flags

MEMBER = "mark(os.environ['NODE'], f\"{os.getpid()} {os.environ['WORLD_SIZE']}\"); wait_for('end')"


def await_rank(job, node, size):
    def latest():
        pid, world = (lines_of(node.name) or ["0 0"])[-1].split()
        return world == str(size) and state_of(pid) and int(pid)

    return job.until(latest, f"a world of {size} on {node.name}")


def hand_over_and_cut(nodes, nnodes="1:3"):
    a, b = nodes[:2]
    command = [*meeting_flags("c10d", a, nnodes, "last_call_timeout=1"), script(MEMBER)]
    on_a, on_b = a.start(*command), b.start(*command)
    await_rank(on_b, b, 2)
    on_a.signal(signal.SIGTERM)
    assert on_a.code == 143
    await_rank(on_b, b, 1)
    b.cut_off()
    return command, on_b


def test_a_host_that_remembers_waits_and_then_joins():
    a, b = nodes = make_nodes("a", "b")
    command, on_b = hand_over_and_cut(nodes)
    attempts = len(lines_of("a"))
    on_a = a.start(*command)
    on_a.until(lambda: "handed the job to" in on_a.err)
    b.reconnect()
    await_rank(on_a, a, 2)
    assert len(lines_of("a")) == attempts + 1
    touch("end")
    assert on_a.code == on_b.code == 0


def test_a_host_that_remembers_begins_anew_once_the_job_has_ended():
    a, b = nodes = make_nodes("a", "b")
    command, on_b = hand_over_and_cut(nodes)
    b.reconnect()
    touch("end")
    assert on_b.code == 0
    assert a.start(*command).code == 0 and lines_of("a")[-1].endswith(" 1")


def test_the_newer_job_stops_on_all_its_nodes_when_the_network_heals():
    a, b, c = nodes = make_nodes("a", "b", "c")
    command, on_b = hand_over_and_cut(nodes)
    older = await_rank(on_b, b, 1)
    forgetful = {"RANKRUN_STATE_DIR": "elsewhere"}  # as in a new container
    on_a, on_c = a.start(*command, env=forgetful), c.start(*command)
    newer = [await_rank(on_a, node, 2) for node in (a, c)]
    b.reconnect()
    for job in (on_a, on_c):
        assert job.code == 125 and "an older job with this --rdzv-id" in job.err
    assert not any(map(state_of, newer)) and state_of(older)
    touch("end")
    assert on_b.code == 0


def test_two_jobs_that_were_both_handed_over_settle_it_too():
    a, b, c = nodes = make_nodes("a", "b", "c")
    command, on_b = hand_over_and_cut(nodes)
    on_a, on_c = a.start(*command, env={"RANKRUN_STATE_DIR": "elsewhere"}), c.start(*command)
    await_rank(on_c, c, 2)
    on_a.signal(signal.SIGTERM)
    assert on_a.code == 143
    await_rank(on_c, c, 1)
    on_a = a.start(*command, env={"RANKRUN_STATE_DIR": "elsewhere"})
    await_rank(on_c, c, 2)
    b.reconnect()
    assert on_c.code == on_a.code == 125
    touch("end")
    assert on_b.code == 0
