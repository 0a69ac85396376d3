"""--hang-timeout on real gloo jobs that deadlock, spin, or are merely slow."""

import json
import re
import signal
import socket
import threading

import pytest
from harness import WORK, lines_of, report, run, script, start, state_of, touch, until
from network import make_nodes, meeting_flags

FLAGS = ["--hang-timeout=3", "--report=report.json"]
GLOO = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank, ones = dist.get_rank(), torch.ones(4)
    def compute(seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            pass
    def load_batch():
        lock = threading.Lock()
        lock.acquire()
        lock.acquire()
    def spin_in_collective():
        work = dist.all_reduce(ones, async_op=True)
        while not work.is_completed():
            pass
"""


def ranks_with_tallies():
    jobs = json.loads(run("status", "--json").out)["jobs"]
    return sum(rank["delay_share"] is not None for job in jobs for rank in job["ranks"])


@pytest.mark.parametrize(
    "peers, doing", [("dist.all_reduce(ones)", "wait"), ("spin_in_collective()", "spin")]
)
def test_the_stuck_rank_is_named_and_the_stacks_come_first(peers, doing):
    source = f"""
    while rank == 1 and not os.path.exists("go"): print(); time.sleep(0.1)
    load_batch() if rank == 1 else {peers}
    """
    job = start(*FLAGS, "--nproc=3", "--log-dir=logs", script(GLOO + source))
    # Beside a thread that spins, the agent can take longer to start than this timeout.
    job.until(lambda: ranks_with_tallies() == 3)
    touch("go")
    assert job.code == 124
    err = job.err
    assert err.index("ranks 0,2 (2 of 3)" if doing == "wait" else "spin_in_collective") < err.index(
        ") hung after"
    )
    assert (
        re.search(r"ranks 0,2 waited \S+ s in all_reduce #1 ", err) and "absent   rank 1 is" in err
    )
    cause = report()["root_cause"]
    assert (cause["kind"], cause["rank"]) == ("hang", 1) and "in load_batch" in cause["traceback"]
    (saved,) = WORK.glob("logs/*/attempt_0/stacks.txt")
    assert "in load_batch" in saved.read_text()


def test_different_calls_end_the_attempt_at_once_and_none_is_blamed():
    job = script(GLOO + "    spin_in_collective() if rank else dist.barrier()")
    err = run(*FLAGS, "--hang-timeout=1h", "--nproc=2", job, expect=124).err
    assert "the job hung after" in err and report()["root_cause"]["rank"] is None
    assert "can never end" in err and "in barrier #1" in err and "in all_reduce #1 of 4 " in err


def test_a_rank_at_a_debuggers_prompt_has_not_hung():
    job = script(
        GLOO
        + """
    if rank:
        sys.stdin = os.popen("sleep 7; echo continue")
        breakpoint()
    dist.barrier(); dist.destroy_process_group()
    """
    )
    assert "rankrun:" not in run(*FLAGS, "--stall-warning=2", "--nproc=2", job).err


def test_ranks_that_all_wait_for_their_loaders_show_where_a_worker_is():
    source = """
    class Shards:
        def __len__(self): return 9
        def __getitem__(self, index): return os.read(os.pipe()[0], 1)
    list(torch.utils.data.DataLoader(Shards(), num_workers=1, multiprocessing_context="fork"))
    """
    err = run(*FLAGS, "--nproc=2", script(GLOO + source), expect=124).err
    assert re.search(r"\n  where .* waiting for its loader worker, which is at .*os.read", err)


def test_a_deadlock_across_nodes_restarts_the_whole_job():
    nodes = make_nodes("a", "b")
    job = script(
        GLOO
        + """
    if ATTEMPT == 0: dist.recv(ones, 1 - rank)
    dist.barrier()  # or one rank could leave while the other is still connecting
    dist.destroy_process_group()
    """
    )
    flags = [*meeting_flags("c10d", nodes[0], 2), "--hang-timeout=3", "--max-restarts=1"]
    for one, node in [(node.start(*flags, job), node) for node in nodes]:
        assert one.code == 0 and "ranks 0-1 (2 of 2)" in one.err
        assert json.loads(node.report.read_text())["history"][0]["cause"]["kind"] == "hang"


def test_slow_and_quiet_phases_are_no_hang():
    job = script(
        GLOO
        + """
    if rank == 0: compute(5)
    dist.barrier()
    if rank == 1: compute(5)
    spin_in_collective()
    compute(5)
    for step in range(10):
        time.sleep(0.5)
        dist.all_reduce(ones)
    dist.destroy_process_group()
    """
    )
    assert "rankrun:" not in run(*FLAGS, "--nproc=2", job).err


@pytest.mark.parametrize("work", ["print(step)", "open('saved', 'ab').write(bytes(MIB))"])
def test_output_and_saving_are_progress_for_the_whole_job(work):
    job = script(f"""
        def go():
            for step in range(10):
                time.sleep(0.5)
                {work}
            mark("end")
        if RANK == 0:
            go() if "print" in {work!r} else in_thread(go)
        wait_for("end")
    """)
    run("--hang-timeout=2", "--nproc=2", job)


def serve_a_sink():
    server = socket.create_server(("127.0.0.1", 7000))

    def drain(connection):
        while connection.recv(1 << 20):
            pass

    def accept():
        while True:
            threading.Thread(target=drain, args=[server.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def test_an_upload_is_progress():
    serve_a_sink()
    job = script("""
        import socket
        if RANK == 0:
            sink, chunk = socket.create_connection(("127.0.0.1", 7000)), bytes(64 << 10)
            for _ in range(50):
                sink.sendall(chunk); time.sleep(0.1)
            mark("end")
        wait_for("end")
    """)
    run("--hang-timeout=2", "--nproc=2", job)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_chatty_thread_does_not_hide_a_hang(ranks):
    serve_a_sink()
    job = script("""
        import socket
        def log():
            sink = socket.create_connection(("127.0.0.1", 7000))
            while True:
                mark("log"); sink.send(b"ok"); time.sleep(0.2)
        in_thread(log)
        time.sleep(999)
    """)
    run("--hang-timeout=2", f"--nproc={ranks}", job, expect=124)


def test_a_stopped_rank_is_found_while_its_peer_spins():
    job = script(
        GLOO + "    os.kill(os.getpid(), signal.SIGSTOP) if rank else spin_in_collective()"
    )
    assert "it is stopped" in run(*FLAGS, "--nproc=2", job, expect=124).err
    assert report()["root_cause"]["rank"] == 1


def test_looking_at_a_rank_does_not_end_its_wait_for_a_signal():
    err = run("--hang-timeout=2", script("signal.pause(); ready()"), expect=124).err
    assert "signal.pause()" in err and not lines_of("ready.0")


def test_a_rank_that_hangs_with_the_gil_shows_its_stack_once_it_is_to_be_ended():
    job = script(
        GLOO
        + """
    import ctypes
    def deadlock(): [ctypes.PyDLL(None).sleep(999) for _ in range(2)]
    deadlock() if RANK == 1 else spin_in_collective()
    """
    )
    run(*FLAGS, "--nproc=2", job, expect=124)
    cause = report()["root_cause"]
    assert cause["rank"] == 1 and "in deadlock" in cause["traceback"]


def test_a_heartbeat_needs_no_timeout():
    run("--nproc=2", script("os.utime(os.environ['RANKRUN_HEARTBEAT'])"))


def test_a_heartbeat_is_exact_both_ways():
    job = script("""
        for step in range(8):
            os.utime(os.environ["RANKRUN_HEARTBEAT"])
            time.sleep(0.5)
        mark("beat")
        while True:
            print("busy and loud") if RANK == 1 else os.utime(os.environ["RANKRUN_HEARTBEAT"])
            time.sleep(0.01)
    """)
    err = run("--hang-timeout=2", "--report=report.json", "--nproc=2", job, expect=124).err
    assert len(lines_of("beat")) == 2 and "no heartbeat from rank 1" in err
    assert report()["root_cause"]["rank"] == 1


def test_a_program_without_python_can_hang_too():
    assert "the command (" in run("exec", "--hang-timeout=1", "sleep", "999", expect=124).err


def test_a_pause_is_no_hang():
    job = start(
        "--hang-timeout=2", script("ready(); wait_until(lambda: print() or os.path.exists('end'))")
    )
    job.marked("ready.0")
    job.signal(signal.SIGTSTP)
    until(lambda: state_of(job.pid) == "T")
    assert "not answering" in run("status").out  # which takes longer than the timeout to find out
    job.signal(signal.SIGCONT)
    until(lambda: "running" in run("status").out)
    touch("end")
    assert job.code == 0


def test_a_pause_is_warned_of_while_pytorchs_timeout_runs():
    job = start("--nproc=2", script(GLOO + "    wait_for('end'); dist.destroy_process_group()"))
    job.until(lambda: ranks_with_tallies() == 2)
    job.signal(signal.SIGTSTP)
    until(lambda: state_of(job.pid) == "T")
    assert "unless it is resumed within 30 min" in job.err
    job.signal(signal.SIGCONT)
    touch("end")
    assert job.code == 0


def test_a_rank_that_runs_on_after_its_peers_is_reported():
    nodes = make_nodes("a", "b")
    job = script(
        "if os.environ['RANK'] == '3': wait_until(lambda: print() or os.path.exists('end'))"
    )
    flags = [*meeting_flags("static", nodes[0], 2), "--nproc=2", "--hang-timeout=2"]
    jobs = [node.start(*flags, f"--node-rank={n}", job) for n, node in enumerate(nodes)]
    jobs[1].until(
        lambda: "rank 3 (b, pid" in jobs[1].err and "all its peers have exited 0" in jobs[1].err
    )
    touch("end")
    assert [one.code for one in jobs] == [0, 0]
