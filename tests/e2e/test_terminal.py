"""A job at a terminal."""

import os
import shutil
import termios

import pytest
from harness import RANKRUN, Process, script, state_of, survivors, touch, until
from terminal import Terminal


def test_ctrl_z_fg_and_ctrl_c():
    terminal = Terminal()
    source = """
        assert all(os.isatty(fd) for fd in (0, 1, 2))
        family(); note_signals("rank")
        wait_for("go"); print("resumed"); wait_for("got.rank"); print("saving"); idle()
    """
    terminal.type(f"{RANKRUN} --shutdown-timeout 1h {script(source)}\n")
    pids = terminal.shell.marked("listening.rank", "daemon.0")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    until(lambda: {state_of(pid) for pid in pids} == {"T"})
    touch("go")
    terminal.type("fg\n")
    terminal.expect("resumed")
    terminal.type("\x03")
    terminal.expect("saving")
    terminal.type("\x03")
    terminal.expect_status(130)
    assert survivors() == {terminal.shell.pid}


@pytest.mark.parametrize(
    ("flags", "stop"),
    [
        ("", "if RANK == 1: breakpoint()"),
        ("--tee 3", "if RANK == 1: breakpoint()"),
        (
            "",
            "import torch.distributed as d; d.init_process_group(); d.breakpoint(1); d.barrier()",
        ),
    ],
    ids=["plain", "teed", "distributed"],
)
def test_breakpoints(flags, stop):
    terminal = Terminal()
    terminal.type(f"{RANKRUN} --nproc-per-node 2 {flags} {script(stop)}\n")
    terminal.expect("(Pdb) ")
    terminal.type("p int(__import__('os').environ['RANK']) + 41000\n")
    terminal.expect("41001")
    terminal.expect("(Pdb) ")
    terminal.type("\x03")
    terminal.expect("KeyboardInterrupt")
    terminal.expect("(Pdb) ")
    terminal.type("c\n")
    terminal.expect_status(0)


def test_a_progress_bar_is_shown_while_it_is_drawn():
    terminal = Terminal()
    source = r"""
        print("\r 10%", end=""); wait_for("go"); print("\r100%")
    """
    terminal.type(f"{RANKRUN} --tee 1 {script(source)}\n")
    terminal.expect("\r\x1b[K[default0]: 10%")
    touch("go")
    assert terminal.expect("\r\x1b[K[default0]:100%") == ""


def test_closing_the_terminal_ends_the_job():
    terminal = Terminal()
    terminal.type(f"{RANKRUN} {script('family(); idle()')}\n")
    terminal.shell.marked("ready.0")
    os.close(terminal.master)
    until(lambda: not survivors())


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_nested_progress_bars_lose_and_alter_no_line(stream):
    source = """
        from tqdm import tqdm
        for epoch in tqdm(range(10), mininterval=0, ncols=60) if RANK == 0 else range(10):
            for step in tqdm(range(8), mininterval=0, leave=False, ncols=40, disable=RANK != 0):
                time.sleep(0.015)
                if step % 4 == 0: tqdm.write(f"loss {epoch}.{step}", getattr(sys, sys.argv[1]))
    """
    tmux = [shutil.which("tmux"), "-S", "tmux.socket"]
    command = f"{RANKRUN} --nproc=2 --tee=3 {script(source)} {stream}; echo over=$?; sleep 999"
    assert (
        Process(*tmux, "new", "-d", "-x200", "-y300", command, env={"SHELL": "/bin/sh"}).code == 0
    )

    def screen():
        capture = Process(*tmux, "capture-pane", "-p")
        return capture.code == 0 and "over=0" in capture.out and capture.out

    shown = until(screen).splitlines()
    for rank in (0, 1):
        lines = [f"[default{rank}]:loss {epoch}.{step}" for epoch in range(10) for step in (0, 4)]
        assert [line for line in shown if line in lines] == lines, "\n".join(shown).strip()


def test_the_modes_that_a_killed_rank_leaves_are_restored():
    terminal = Terminal()
    before = termios.tcgetattr(terminal.master)
    terminal.type(f"{RANKRUN} {script('import tty; tty.setraw(0); os.kill(os.getpid(), 9)')}\n")
    terminal.expect_status(137)
    assert termios.tcgetattr(terminal.master) == before


def test_ctrl_c_stops_a_job_that_has_left_its_debugger():
    terminal = Terminal()
    terminal.type(f"{RANKRUN} --shutdown-timeout 1 {script('breakpoint(); ready(); idle()')}\n")
    terminal.expect("(Pdb) ")
    terminal.type("c\n")
    terminal.shell.marked("ready.0")
    terminal.type("\x03")
    terminal.expect_status(130)


def test_a_teed_bar_fills_the_terminal_beside_its_prefix():
    terminal = Terminal()
    termios.tcsetwinsize(terminal.master, (40, 132))
    terminal.type(
        f"{RANKRUN} --tee 3 {script('import tqdm; list(tqdm.trange(3, dynamic_ncols=True))')}\n"
    )
    terminal.expect("[default0]:100%")
    assert len("[default0]:100%" + terminal.expect("\r\n")) == 131
