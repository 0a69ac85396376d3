"""--unattended on several nodes: a bad one is left out."""

import json

import pytest
from harness import JOBS, WORK, lines_of, run, script, touch, until
from network import make_nodes, meeting_flags
from slurm import ask, await_end, job_field, start_slurm, submit

CONF = "last_call_timeout=20,keep_alive_interval=2,keep_alive_max_attempt=3"
BREAKS = """
    node = os.environ.get("NODE") or os.environ["SLURMD_NODENAME"]
    mark(f"ran.{node}", os.environ["WORLD_SIZE"])
    wait_for("break")
    if node == sys.argv[1]: raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    wait_for("end")
"""
NOTIFY = '--notify=echo "$RANKRUN_EVENT $RANKRUN_HOST $RANKRUN_CLASS" >>told'


def await_spare(node, command):
    job = node.start(*command)
    job.until(lambda: "waits as a spare" in job.err)
    return job


@pytest.mark.parametrize(("backend", "bad"), [("c10d", "a"), ("c10d", "b"), ("etcd", "a")])
def test_a_waiting_node_takes_the_place_of_one_with_a_hardware_error(backend, bad):
    a, b, c = make_nodes("a", "b", "c")
    command = [*meeting_flags(backend, a, "2", CONF), "--unattended", NOTIFY, script(BREAKS), bad]
    jobs = [a.start(*command), b.start(*command)]
    jobs[0].marked("ran.a", "ran.b")
    jobs.append(await_spare(c, command))
    touch("break")
    jobs[0].marked("ran.c")
    touch("end")
    assert [job.code for job in jobs] == [0, 0, 0] and len(lines_of(f"ran.{bad}")) == 1
    assert f"on c, which was waiting; {bad} stays out of this job" in jobs[0].err
    assert [one["host"] for one in json.loads(c.report.read_text())["excluded"]] == [bad]
    assert [line.split()[0] for line in lines_of("told")] == ["restarted", "finished"]
    assert lines_of("told")[0] == f"restarted {bad} node"


def test_an_elastic_job_goes_on_without_it_even_if_its_launcher_is_started_again():
    a, b = make_nodes("a", "b")
    command = [*meeting_flags("c10d", a, "1:2", CONF), "--unattended", script(BREAKS), "b"]
    touch("break")
    on_a, on_b = a.start(*command), b.start(*command)
    on_a.until(lambda: lines_of("ran.a")[-1:] == ["1"])
    on_b.signal(15)
    assert on_b.code == 143
    on_b = b.start(*command)
    on_b.until(lambda: "runs no rank of the job again" in on_b.err)
    touch("end")
    assert (on_a.code, on_b.code, lines_of("ran.b")) == (0, 0, ["2"])


def test_with_no_way_round_it_the_job_ends_and_names_the_node():
    a, b = make_nodes("a", "b")
    command = [*meeting_flags("static", a, "2"), "--unattended", NOTIFY, script(BREAKS), "b"]
    touch("break")
    jobs = [node.start(f"--node-rank={rank}", *command) for rank, node in enumerate((a, b))]
    assert [job.code for job in jobs] == [1, 1] and lines_of("told") == ["failed b node"]
    assert "not tried, because b stays out of this job" in jobs[0].err


def test_the_loss_of_the_host_is_notified_once():
    nodes = make_nodes("a", "b", "c")
    command = [*meeting_flags("c10d", nodes[0], "3", CONF), NOTIFY, script(BREAKS), "none"]
    jobs = [node.start(*command) for node in nodes]
    jobs[0].marked("ran.a", "ran.b", "ran.c")
    jobs[0].signal(9)
    assert [job.code for job in jobs[1:]] == [125, 125]
    assert lines_of("told") == ["failed a unknown"]


def test_an_order_on_one_node_is_for_all():
    a, b = make_nodes("a", "b")
    command = [*meeting_flags("c10d", a, "2", CONF), script(BREAKS), "none"]
    jobs = [a.start(*command), b.start(*command)]
    jobs[0].marked("ran.a", "ran.b")
    run("restart", "--now", jobs[1].pid)
    jobs[0].until(lambda: len(lines_of("ran.a")) == len(lines_of("ran.b")) == 2)
    run("stop", "--now", jobs[1].pid)
    assert [job.code for job in jobs] == [143, 143]


def test_a_node_at_the_root_of_two_hangs_in_a_row_gives_way():
    a, b, c = make_nodes("a", "b", "c")
    job = script("""
        import torch, torch.distributed as dist
        mark(f"ran.{os.environ['NODE']}")
        dist.init_process_group("gloo")
        dist.barrier()
        wait_for("break")
        if os.environ["NODE"] == "b": threading.Event().wait()
        dist.barrier()
    """)
    command = [*meeting_flags("c10d", a, "2", CONF), "--unattended", "--hang-timeout=6", job]
    jobs = [a.start(*command), b.start(*command)]
    jobs[0].marked("ran.a", "ran.b")
    jobs.append(await_spare(c, command))
    touch("break")
    assert [job.code for job in jobs] == [0, 0, 0] and len(lines_of("ran.b")) == 2
    assert "b stays out of this job, as it has hung the job 2 times in a row" in jobs[0].err


@pytest.mark.parametrize("bad", ["node1", "node2"])
def test_slurm_requeues_the_job_without_it(bad):
    start_slurm()
    touch("break")
    job = submit(JOBS / "../../configs/preemptible.sbatch", "--nproc=1", script(BREAKS), bad)
    until(lambda: lines_of("ran.node3") or job_field(job, "JobState") == "FAILED", "the requeue")
    assert job_field(job, "ExcNodeList") == bad and job_field(job, "Restarts") == "1"
    touch("end")
    assert await_end(job) == ("COMPLETED", "0:0") and len(lines_of(f"ran.{bad}")) == 1
    assert f"is requeued without {bad}" in (WORK / "batch.stdout").read_text()


def test_a_job_that_asks_for_that_node_is_not_left_pending():
    start_slurm()
    touch("break")
    line = f"exec rankrun --unattended --requeue {script(BREAKS)} node2"
    assert await_end(job := submit("-w", "node2", body=line)) == ("FAILED", "1:0")
    assert "--nodelist" in (WORK / "batch.stdout").read_text()
    assert "ExcNodeList=(null)" in ask("scontrol", "show", "job", job)
