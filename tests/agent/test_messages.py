"""What a running agent sends, read from its socket."""

import collections
import contextlib
import errno
import functools
import os
import subprocess
import sys

import pytest
from harness import ROOT, WORK
from launcher_end import FOLDER, VARIABLES, Launcher, start_agent

MIB = 1 << 20


def test_hello_says_who_it_is():
    os.environ["RANK"] = "3"
    hello = start_agent().hello
    wanted = {"pid": os.getpid(), "slot": "0", "forked": False, "RANK": "3", "LOCAL_RANK": ""}
    assert hello.items() >= wanted.items()


def test_its_modules_stay_out_of_the_jobs():
    modules, path = set(sys.modules), [one for one in sys.path if one != str(FOLDER)]
    start_agent().ask("census 1")
    assert set(sys.modules) - modules <= sys.stdlib_module_names and sys.path == path


def test_a_stack_has_source_only_for_the_innermost_frame_and_the_users():
    stack = start_agent().ask("stack")["stack"]
    own = next(frame for frame in stack if frame["function"].startswith("test_a_stack"))
    assert (own["file"], own["source"]) == (__file__, 'stack = start_agent().ask("stack")["stack"]')
    assert {frame["source"] for frame in stack[1:] if "site-packages" in frame["file"]} == {""}


def test_a_question_that_fails_does_not_cost_the_next():
    launcher = start_agent()
    launcher.send("census many\nunknown")
    assert launcher.ask("stack")["stack"]


@pytest.mark.parametrize("python", ["python3.8", "python3.14"])
def test_it_needs_no_lock_that_an_importing_job_owns(python):
    source = (
        "import _imp; _imp.acquire_lock(); print(); input(); _imp.release_lock(); print(); input()"
    )
    command = [ROOT / ".deps" / python / "bin/python", "-uc", source]
    launcher = Launcher()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=VARIABLES, **pipes) as job:
        launcher.accept()
        job.stdout.readline()
        launcher.send("census 1")
        assert launcher.ask("stack")["stack"][0]["function"] == "<module>"
        job.stdin.write(b"\n")
        job.stdout.readline()
        assert launcher.ask("census 2")["number"] == 2
        job.stdin.write(b"\n")


def test_a_job_that_trains_within_an_import_gets_its_census():
    (WORK / "train.py").write_text("print(); input()")
    launcher = Launcher()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    command = [sys.executable, "-uc", "import train"]
    with subprocess.Popen(command, cwd=WORK, env=VARIABLES, **pipes) as job:
        launcher.accept()
        job.stdout.readline()
        assert launcher.ask("census 1")["number"] == 1
        job.stdin.write(b"\n")


@pytest.mark.parametrize(
    ("status", "error", "wanted"),
    [
        (3, None, {"status": 3}),
        (257, None, {"status": 1}),
        ("no data", None, {"status": 1, "head": "SystemExit: no data\n"}),
        (1, KeyError("label"), {"left_out": 0, "tail": ""}),
        (1, OSError(errno.ENOSPC, "full", "a.pt"), {"write": "full", "path": f"{WORK}/a.pt"}),
        (1, OSError(errno.EDQUOT, "quota", "a.pt"), {"write": "quota", "no_inodes": False}),
    ],
)
def test_an_exit_is_sent_with_the_error_at_hand(status, error, wanted):
    launcher = start_agent()
    with contextlib.suppress(SystemExit):
        try:
            raise error or sys.exit(status)
        except Exception:
            sys.exit(status)
    assert launcher.receive("exiting").items() >= wanted.items()


def test_a_huge_error_keeps_both_ends():
    launcher = start_agent()
    with contextlib.suppress(SystemExit):
        sys.exit("first" + "\0" * 20_000 + "last")
    message = launcher.receive("exiting")
    assert message["head"].startswith("SystemExit: first") and message["tail"].endswith("last\n")
    assert len(message["head"]) + message["left_out"] + len(message["tail"]) == 20_022


def holder_after_growth(held, grow):
    """It gains 10 MiB before each census."""
    launcher = start_agent()
    for number in (1, 2, 3):
        for at in range(10):
            grow(held, 10 * number + at)
        census = launcher.ask(f"census {number}")
    holder = census["holders"][0]
    assert holder["ram"] == pytest.approx(20 * MIB, rel=0.15) and holder["since"] == 1
    return holder


@pytest.mark.parametrize(
    ("held", "grow", "wanted"),
    [
        ([], lambda it, _: it.append(bytes(MIB)), {"form": "items", "type": "list"}),
        ({}, lambda it, at: it.update({at: bytes(MIB)}), {"count": 30, "added": 20}),
        (collections.deque(maxlen=99), lambda it, _: it.append(bytes(MIB)), {"capacity": 99}),
        (functools.cache(lambda _: bytes(MIB)), lambda it, at: it(at), {"form": "cache"}),
        (bytearray(), lambda it, _: it.extend(bytes(MIB)), {"form": "elements"}),
    ],
    ids=["list", "dict", "deque", "cache", "buffer"],
)
def test_a_census_names_and_weighs_what_grows(held, grow, wanted):
    assert holder_after_growth(held, grow).items() >= {"path": "held", **wanted}.items()


def test_a_census_weighs_tensors_with_their_graphs():
    import torch

    def grow(losses, _):
        losses.append(torch.ones(MIB // 4, requires_grad=True).exp().sum())

    holder = holder_after_growth([], grow)
    assert holder["tensors"] and holder["graphs"] and not holder["unsure"]


def test_a_rank_is_followed_from_dialling_to_leaving():
    launcher = start_agent()
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=0, world_size=1)
    wanted = {"address": "127.0.0.1", "port": "29500", "rank": 0, "world_size": 1}
    assert launcher.receive("dialling").items() >= wanted.items()
    assert launcher.receive("joined")["world_size"] == 1
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    launcher.send("watch")
    (count,) = launcher.receive("tally")["counts"]
    wanted = {"group": "gloo:0:0:1", "entered": 3, "timeout": 1_800_000, "is_recorded": True}
    assert count.items() >= wanted.items()
    tally = launcher.receive("tally")
    assert tally["stack"] and tally["lines"][0].keys() == {"file", "line", "time"}
    assert launcher.receive("recorder")["unfinished"] == 0
    dist.destroy_process_group()
    assert launcher.receive("left")
