"""Who waits for whom, with no --hang-timeout: at PyTorch's timeout, in a notice and at a stop."""

import json
import re
import signal

import pytest
from harness import (
    OLD_PYTHON,
    PYTHON,
    report,
    run,
    script,
    start,
    touch,
)
from network import make_nodes, meeting_flags

REPORT = "--report=report.json"
GLOO = """
    import datetime, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank, ones = dist.get_rank(), torch.ones(4)
    dist.barrier()  # start-up on a busy machine must not meet the short timeout
    short = dist.new_group(timeout=datetime.timedelta(seconds=5))
    for _ in range(3): dist.all_reduce(ones, group=short)
    def stuck(): threading.Event().wait()
"""
each_torch = pytest.mark.parametrize("python", [PYTHON, OLD_PYTHON], ids=["new", "old"])


def verdict(source, ranks, python=PYTHON):
    job = script(GLOO + source, "job.py")
    run(REPORT, f"--nproc={ranks}", job, env={"PYTHON_EXEC": python}, expect=1)
    cause = report()["root_cause"]
    return cause, "\n".join(line["text"] for line in cause["details"])


def line_of(text):
    with open("job.py") as source:
        return f"job.py:{next(n for n, line in enumerate(source, 1) if text in line)}"


@each_torch
def test_a_timeout_is_the_fault_of_the_rank_whose_loader_is_stuck(python):
    source = """
    class Shards:
        def __len__(self): return 9
        def __getitem__(self, index):
            if rank == 2 and index == 2: os.read(os.pipe()[0], 1)
            return index
    for _ in torch.utils.data.DataLoader(Shards(), num_workers=1, multiprocessing_context="fork"):
        dist.all_reduce(ones * 2, group=short)
    """
    cause, lines = verdict(source, 3, python)
    assert (cause["kind"], cause["rank"]) == ("hang", 2) and "__getitem__" in cause["traceback"]
    assert re.search(rf"ranks 0-1 waited \S+ s in all_reduce #6 \({line_of('ones * 2')}\)", lines)
    assert f"waiting for its loader worker, which is at {line_of('os.read')}: " in lines


@pytest.mark.parametrize(
    ("fault", "wanted"),
    [
        (
            "os.kill(os.getpid(), signal.SIGSTOP)",
            r"worker with pid \d+ shows no stack: it is stopped",
        ),
        ("re.match('(a+)+b', 'a' * 99)", r"worker with pid \d+ shows no stack: .*GIL"),
    ],
    ids=["stopped", "keeps the GIL"],
)
def test_a_loader_worker_that_cannot_answer_is_shown_too(fault, wanted):
    source = f"""
    import re, signal
    class Shards:
        def __len__(self): return 9
        def __getitem__(self, index):
            if rank and index == 2: {fault}
            return index
    for _ in torch.utils.data.DataLoader(Shards(), num_workers=1, multiprocessing_context="fork"):
        dist.all_reduce(ones)
    """
    job = start("--stall-warning=6", "--nproc=2", script(GLOO + source, "job.py"))
    job.until(lambda: re.search(f"absent +rank 1 .*{wanted}", job.err))
    assert re.search(wanted, run("stacks").out)
    job.signal(signal.SIGTERM)
    assert job.code == 143


@each_torch
def test_ranks_in_different_calls_are_shown_and_none_is_blamed(python):
    source = "    dist.all_reduce(ones * 2, group=short) if rank else dist.barrier(short)"
    cause, lines = verdict(source, 3, python)
    assert cause["rank"] is None and "different calls" in lines
    assert re.search(
        r"ranks 1-2 waited .* in all_reduce #4.*\nrank 0 waited .* in barrier #4", lines
    )


@each_torch
def test_a_pipeline_names_the_stage_at_the_end_of_the_chain(python):
    cause, lines = verdict("    dist.recv(ones, rank - 1, short) if rank else stuck()", 3, python)
    assert cause["rank"] == 0 and re.search(r"from rank 0.*\nrank 2 .* recv from rank 1", lines)


def test_a_rank_that_is_stuck_in_a_native_exit_handler_is_said_to_run_no_python():
    source = """
    import atexit
    atexit.register(time.sleep, 999) if rank else dist.all_reduce(ones, group=short)
    """
    job = script(GLOO + source, "job.py")
    ended = run("--nproc=2", job, env={"RANKRUN_DEBUG": "1"}, expect=1)
    assert re.search("absent +rank 1 .*native exit handler", ended.err)
    assert "the agent in pid" not in ended.err


@pytest.mark.parametrize("leaves", ["os._exit(0)", "sys.exit()"])
def test_a_rank_that_exits_0_early_is_the_cause(leaves):
    cause, lines = verdict(f"    {leaves} if rank else dist.barrier(group=None)", 2)
    assert cause["rank"] == 1 and "exited with status 0 before" in cause["message"]
    assert f"rank 0 then lost its connection to a peer at {line_of('group=None')}" in lines


def test_a_rank_that_exits_0_early_on_another_node_is_the_cause():
    nodes = make_nodes("a", "b")
    job = script(GLOO + "    sys.exit() if rank else dist.barrier()")
    flags = meeting_flags("static", nodes[0], 2)
    jobs = [node.start(*flags, f"--node-rank={n}", job) for n, node in enumerate(nodes)]
    for one in jobs:
        assert one.code == 1 and re.search(r"rank 1 \(b, pid \d+\) exited with status 0", one.err)


def test_a_timeout_names_a_rank_on_another_node():
    nodes = make_nodes("a", "b")
    job = script(GLOO + "    stuck() if rank else dist.barrier(short)")
    flags = meeting_flags("static", nodes[0], 2)
    jobs = [node.start(*flags, f"--node-rank={n}", job) for n, node in enumerate(nodes)]
    for one, node in zip(jobs, nodes, strict=True):
        assert one.code == 1 and one.err.count("its ranks are here") == 1
        cause = json.loads(node.report.read_text())["root_cause"]
        assert (cause["rank"], cause["host"]) == (1, "b") and "in stuck" in cause["traceback"]


def test_a_long_wait_gets_one_notice_and_a_line_when_it_ends():
    source = "    rank and wait_for('go'); dist.barrier(); dist.destroy_process_group()"
    job = start("--stall-warning=2", "--nproc=2", script(GLOO + source))
    job.until(lambda: "keeps its peers waiting" in job.err)
    assert "rankrun: rank 1 " in job.err and re.search("rank 0 has waited .* in barrier", job.err)
    touch("go")
    assert job.code == 0 and job.err.count("keeps its peers") == 1
    assert "wait has ended after" in job.err


def test_a_job_that_is_stopped_while_it_stalls_leaves_its_stacks():
    source = "    stuck() if rank else dist.barrier()"
    job = start("--stall-warning=3", "--nproc=2", script(GLOO + source))
    job.until(lambda: "keeps its peers waiting" in job.err)
    job.signal(signal.SIGTERM)
    assert job.code == 143 and "is stopped while it stands still" in job.err
    ending = run("history", "last").out
    assert "absent   rank 1 is at" in ending and "in stuck" in ending


def test_a_slow_rank_is_named_with_its_line_and_shown_everywhere():
    source = """
    while not ones[0] < 0:
        time.sleep(0.05)
        if rank: time.sleep(0.1)
        ones[0] = -os.path.exists("end"); dist.all_reduce(ones)
    dist.destroy_process_group()
    """
    job = start(REPORT, "--nproc=2", script(GLOO + source, "job.py"))
    job.until(lambda: "slows the job" in job.err)
    assert "rankrun: rank 1 " in job.err and f"own code at {line_of('if rank: time')} " in job.err
    fast, slow = json.loads(run("status", "--json").out)["jobs"][0]["ranks"]
    assert fast["delay_share"] == 0 and slow["delay_share"] > 0.1 and "DELAY" in run("status").out
    touch("end")
    assert job.code == 0 and job.err.count("slows the job") == 1
    fast, slow = report()["collectives"]
    assert slow["delay_seconds"] > fast["delay_seconds"] and fast["per_second"] > 0


def test_a_rank_that_keeps_the_gil_from_the_start_is_named():
    cause, _ = verdict("    sum(range(10**12)) if rank else dist.barrier(short)", 2)
    assert cause["rank"] == 1 and "sum(range" in cause["traceback"]
