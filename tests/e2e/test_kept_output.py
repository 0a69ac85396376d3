"""rankrun logs, and --merge-output."""

import itertools
import re
import stat
import subprocess

from harness import (
    RANKRUN,
    WORK,
    assert_peak_rss_below,
    lines_of,
    run,
    script,
    start,
    status,
    touch,
)
from network import make_nodes

HISTORY = WORK / ".local/state/rankrun/history"


def test_each_ranks_lines_are_kept_for_every_attempt_with_no_flag():
    source = r"""
        print("hello from", RANK, "in", ATTEMPT)
        print("\x1b[32mgreen\x1b[0m \x1b]0;title\x07", file=sys.stderr)
        for percent in range(0, 101, 10): print(f"\r{percent}%", end="", file=sys.stderr)
        print(file=sys.stderr)
        secret = subprocess.check_output(["sh", "-c", "echo hunter2"])
        subprocess.run(["bash", "-c", "echo shell; echo hunter2 > token; printf '%s\n' again"])
        os.write(1, b"no \xff newline")
        mark(f"done.{ATTEMPT}.{RANK}"); wait_for(f"done.{ATTEMPT}.{1 - RANK}")
        sys.exit(1 - ATTEMPT)
    """
    run("--nproc-per-node=2", "--max-restarts=1", script(source))
    rest = ["green \\x1b]0;title\\x07", "100%", "shell", "again", "no \ufffd newline"]
    assert run("logs", "--rank=1", "last").out.splitlines() == [
        *("--- attempt 0 ---", "hello from 1 in 0", *rest),
        *("--- attempt 1 ---", "hello from 1 in 1", *rest),
    ]
    lines = run("logs", "--attempt=1").out.splitlines()
    assert len(lines) == 12 and {"[0] hello from 0 in 1", "[1] shell"} < set(lines)
    assert "output of rank 0-1, from attempt 0-1" in run("logs", "--rank=2", expect=1).err
    assert "use a number" in run("logs", "--rank=x", expect=2).err
    (kept,) = HISTORY.glob("*/output.txt")
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600 and b"hunter2" not in kept.read_bytes()


def test_following_gives_each_line_once_and_ends_with_the_job():
    job = start(script("print('first'); print('waiting', end=''); wait_for('go'); print('last')"))
    job.until(lambda: list(HISTORY.glob("*/events.jsonl")) and status())
    follower = start("logs", "-f", status()["id"])
    follower.until(lambda: "waiting" in follower.out)
    touch("go")
    assert (follower.code, follower.out) == (0, "[0] first\n[0] waiting\n[0] last\n")


def test_a_flood_is_bounded_and_displaces_no_other_rank():
    source = """
        print("start", RANK)
        wait_for("go")
        for n in range(1_000_000 * RANK): os.write(1, b"line %d of a flood of words\\n" % n)
        print("end", RANK); ready(); wait_for("leave")
    """
    job = start("--nproc-per-node=2", script(source), stdout=subprocess.DEVNULL)
    job.until(lambda: start("logs").code == 0 and run("logs").out.count("start") == 2)
    touch("go")
    job.marked("ready.0", "ready.1")
    assert_peak_rss_below(job.pid, 48)
    touch("leave")
    assert job.code == 0
    assert next(HISTORY.glob("*/output.txt")).stat().st_size <= 4 << 20
    assert run("logs", "--rank=0").out == "start 0\nend 0\n"
    lines = run("logs", "--rank=1").out.splitlines()
    assert lines[0] == "start 1" and lines[-2].startswith("line 999999 ") and lines[-1] == "end 1"
    numbers = [int(line.split()[1]) if line.startswith("line") else None for line in lines[1:-1]]
    assert None in numbers
    assert all(None in pair or pair[1] == pair[0] + 1 for pair in itertools.pairwise(numbers))


def test_the_redrawing_of_nested_bars_is_not_kept():
    source = """
        from tqdm import tqdm
        for epoch in tqdm(range(3)):
            for _ in tqdm(range(500), "inner", leave=False, mininterval=0, miniters=1): pass
            tqdm.write(f"result {epoch}", sys.stderr)
    """
    run(script(source))
    shown = run("logs", "--rank=0").out
    assert re.findall(r"result (\d)\n", shown) == ["0", "1", "2"] and shown.count("inner") < 10


def test_nothing_is_kept_under_no_history():
    run("--no-history", script("print('private')"))
    assert not HISTORY.exists() and "--no-history" in run("logs", expect=1).err


def test_the_ranks_that_a_command_starts_are_told_apart():
    rank = script("print('I am', os.environ['RANK']); mark('up'); wait_for('go')")
    source = f"""
        command = [sys.executable, "-u", {str(rank)!r}]
        ranks = [subprocess.Popen(command, env={{**os.environ, "RANK": n}}) for n in "01"]
        sys.exit(max(one.wait() for one in ranks))
    """
    job = start(script(source))
    job.until(lambda: len(lines_of("up")) == 2)
    touch("go")
    assert job.code == 0 and run("logs", "--rank=1").out == "I am 1\n"


def test_all_nodes_that_share_a_home_are_shown_under_any_of_their_ids():
    nodes = make_nodes("a", "b")
    source = script("print('rank', os.environ['RANK']); mark('up'); wait_for('go')")
    flags = (
        "--nnodes=2",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={nodes[0].address}",
        "--rdzv-id=j",
    )
    jobs = [node.start(*flags, source) for node in nodes]
    jobs[0].until(lambda: len(lines_of("up")) == 2)
    (listed,) = run("history").out.splitlines()[1:]
    for node in nodes:
        assert node.process(RANKRUN, "status", listed.split()[0]).code == 0
    touch("go")
    assert [job.code for job in jobs] == [0, 0]
    for folder in HISTORY.iterdir():
        shown = run("logs", folder.name.split("-")[2]).out
        assert sorted(shown.splitlines()) == ["[0] rank 0", "[1] rank 1"]


def test_a_line_of_many_ranks_is_printed_once_and_the_files_have_it_all():
    source = """
        print("alone", RANK) if RANK == 2 else None
        ready(); wait_for("go")
        os.write(1, b"own %d\\ncommon\\ncommon\\n" % RANK); os.write(2, b"a warning\\n")
    """
    flags = "--nproc-per-node=4", "--merge-output", "--tee=1", "--log-dir=logs"
    job = start(*flags, script(source))
    job.marked(*(f"ready.{rank}" for rank in range(4)))
    job.until(lambda: job.out == "[2] alone 2\n")
    touch("go")
    assert job.code == 0

    def writers(text, shown):
        """A rank that a busy machine makes late gets a line of its own."""
        prefixes = re.findall(rf"^\[([\d,-]+)\] {text}$", shown, re.MULTILINE)
        spans = [part.split("-") for prefix in prefixes for part in prefix.split(",")]
        return len(prefixes), sorted(n for s in spans for n in range(int(s[0]), int(s[-1]) + 1))

    assert writers("common", job.out)[1] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert writers("common", job.out)[0] < 8 and writers("a warning", job.err)[1] == [0, 1, 2, 3]
    assert next(WORK.glob("logs/*/*/3/stdout.log")).read_text() == "own 3\ncommon\ncommon\n"
    assert run("logs", "--rank=1").out == "own 1\ncommon\ncommon\na warning\n"
