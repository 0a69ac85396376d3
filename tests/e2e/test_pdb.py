"""--pdb, at a real terminal."""

import subprocess

import pytest
from harness import PYTHON, RANKRUN, WORK, lines_of, report, run, script, start, state_of, until
from network import make_nodes
from terminal import Terminal

TRAINING = """
    import torch, torch.distributed as dist
    def step(rank, number):
        label = 41000 + number
        if (rank, number) == (1, 3): raise KeyError("label")
        dist.all_reduce(torch.ones(1))
    def train(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        mark(f"pid.{rank}")
        try:
            for number in range(100): step(rank, number)
        finally:
            if "finally" in sys.argv: dist.destroy_process_group()
    if __name__ == "__main__":
        torch.multiprocessing.spawn(train, nprocs=2) if "spawn" in sys.argv else train(RANK)
"""


@pytest.mark.parametrize(
    ("flags", "way"),
    [
        ("--nproc-per-node 2 --redirects 3 --log-dir logs", "plain"),
        ("--nproc-per-node 2 --preload torch", "finally"),
        ("", "spawn"),
    ],
    ids=["plain", "finally", "spawn"],
)
def test_the_first_to_raise_is_debugged_while_the_other_is_held(flags, way):
    terminal = Terminal()
    terminal.type(f"{RANKRUN} --pdb --report report.json {flags} {script(TRAINING)} {way}\n")
    before = terminal.expect("(Pdb) ")
    assert "rank 1 (" in before and "opens a debugger" in before and "KeyError: 'label'" in before
    (other,) = terminal.shell.marked("pid.0")
    until(lambda: state_of(other) == "T")
    terminal.type("\x03")
    terminal.expect("KeyboardInterrupt")
    terminal.type("p label + 1\n")
    assert "rankrun" not in terminal.expect("41004")
    terminal.type("q\n")
    terminal.expect_status(1)
    cause = report()["root_cause"]
    assert cause["rank"] == 1 and "KeyError" in cause["message"]


def test_no_timeout_fires_and_ranks_that_also_raise_keep_quiet():
    source = """
        os.utime(os.environ["RANKRUN_HEARTBEAT"])
        ready(); wait_for("ready.0", "ready.1", "ready.2")
        raise ValueError(f"of rank {RANK}")
    """
    terminal = Terminal()
    flags = "--pdb --nproc-per-node 3 --hang-timeout 5 --shutdown-timeout 1 --report report.json"
    terminal.type(f"{RANKRUN} {flags} {script(source)}\n")
    assert terminal.expect("(Pdb) ").count("ValueError: of rank") == 1
    terminal.type("p time.sleep(12) or RANK + 41000\n")
    assert "rank" not in terminal.expect("\n4100")
    debugged = int(terminal.expect("\r"))
    terminal.type("c\n")
    terminal.expect_status(1)
    assert (report()["root_cause"]["kind"], report()["root_cause"]["rank"]) == ("exit", debugged)


def test_the_ranks_of_other_nodes_are_held_too():
    nodes = make_nodes("a", "b")
    source = script(
        "mark(f'pid.{sys.argv[1]}'); wait_for('pid.0', 'pid.1'); 1 / int(sys.argv[1]); idle()"
    )
    flags = "--pdb", "--nnodes=2", f"--master-addr={nodes[0].address}"
    jobs = [
        node.start(*flags, f"--node-rank={at}", source, at, stdin=subprocess.PIPE)
        for at, node in enumerate(nodes)
    ]
    jobs[0].until(lambda: "(Pdb) " in jobs[0].out)
    jobs[1].until(lambda: "opens a debugger on its node" in jobs[1].err)
    until(lambda: state_of(int(lines_of("pid.1")[0])) == "T")
    jobs[0].popen.stdin.close()
    assert [job.code for job in jobs] == [1, 1] and "ZeroDivisionError" in jobs[1].err


def test_a_helper_a_caught_error_and_a_healthy_job_open_none():
    source = f"""
        assert subprocess.run([{PYTHON!r}, "-c", "1 / 0"]).returncode == 1
        try: 1 / 0
        except ZeroDivisionError: pass
    """
    job = run("--pdb", script(source))
    assert "(Pdb)" not in job.out and "has no terminal" in job.err
    assert "leave out one" in run("--pdb", "--unattended", script(""), expect=2).err


def test_an_error_that_is_logged_before_sys_exit_is_debugged_from_a_pipe():
    source = """
        def load(path): return open(path)
        try: load("absent")
        except OSError: sys.exit(3)
    """
    (WORK / "commands").write_text("p path * 2\n")
    with open(WORK / "commands") as commands:
        job = start("--pdb", script(source), stdin=commands)
    assert job.code == 3 and "absentabsent" in job.out
