"""Ranks that a command starts by itself."""

import json
import os
import signal

import pytest
from gpus import simulated_gpus
from harness import (
    PYTHON,
    WORK,
    lines_of,
    report,
    run,
    script,
    start,
    survivors,
    touch,
)

# As accelerate and DeepSpeed do: it stops the rest once one has failed, and then fails itself.
LAUNCHER = """
    ranks = [
        subprocess.Popen([sys.executable, sys.argv[1]], env={**os.environ, "LOCAL_RANK": str(n)})
        for n in range(3)
    ]
    wait_until(lambda: any(r.poll() for r in ranks) or all(r.poll() == 0 for r in ranks))
    for rank in ranks:
        rank.terminate()
    if any([rank.wait() for rank in ranks]):
        raise RuntimeError("ChildFailedError")
"""
READY = ("ready.0", "ready.1", "ready.2")


def launch(source, *flags, **options):
    command = [PYTHON, script(LAUNCHER), script(source)]
    return start("exec", "--report=report.json", *flags, "--", *command, **options)


def rows(job):
    return json.loads(run("status", "--json", job.pid).out)["jobs"][0]["ranks"]


@pytest.mark.parametrize(
    ("failure", "wanted"),
    [
        ("raise KeyError('label')", "KeyError: 'label'"),
        ("import ctypes; ctypes.string_at(0)", "Segmentation fault"),
        ("sys.exit(7)", "exited with status 7"),
    ],
)
def test_the_rank_that_failed_first_is_the_cause(failure, wanted):
    job = launch(f"""
        ready(); wait_for(*{READY})
        if RANK == 1:
            {failure}
        idle()
    """)
    assert job.code == 1
    cause = report()["root_cause"]
    assert (cause["rank"], cause["local_rank"], cause["pid"]) == (1, 1, *job.marked("ready.1"))
    block = job.err[job.err.index("rankrun: rank 1 (") :]
    assert wanted in block and "ChildFailedError" not in block


def test_a_victim_that_fails_first_is_not_the_cause():
    job = launch(f"""
        ready(); wait_for(*{READY})
        signal.signal(signal.SIGTERM, signal.SIG_IGN if RANK == 2 else signal.SIG_DFL)
        mark(f"armed.{{RANK}}"); wait_for("armed.2")
        if RANK == 0:
            import atexit; atexit.register(mark, "victim")
            raise RuntimeError("Connection closed by peer")
        if RANK == 2:
            wait_for("victim")
            raise KeyError("label")
        idle()
    """)
    assert job.code == 1 and report()["root_cause"]["rank"] == 2


def test_a_command_that_crashes_after_its_rank_has_raised_has_its_status_explained():
    launcher = script("""
        subprocess.run([sys.executable, "-c", "{}['label']"], env={**os.environ, "LOCAL_RANK": "1"})
        os.kill(os.getpid(), signal.SIGSEGV)
    """)
    block = run("exec", PYTHON, launcher, expect=139).err.rpartition("rankrun: ")[2]
    assert "KeyError" in block and "then ended with status 139, as after SIGSEGV" in block


def test_a_rank_that_vanishes_is_named():
    job = launch("ready(); idle()")
    victim = job.marked(*READY)[2]
    os.kill(victim, signal.SIGKILL)
    assert job.code == 1 and report()["root_cause"]["pid"] == victim


def test_a_single_process_of_accelerate_is_a_rank_although_it_is_given_none():
    source = """
        import torch
        torch.ones(1, requires_grad=True).sum().backward()
        ready(); wait_for("go"); raise KeyError("label")
    """
    command = [PYTHON, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"]
    job = start("exec", "--report=report.json", "--", *command, script(source))
    (pid,) = job.marked("ready.0")
    job.until(lambda: [row["pid"] for row in rows(job)] == [pid])
    touch("go")
    assert job.code == 1 and report()["root_cause"]["pid"] == pid
    assert report()["root_cause"]["traceback"].endswith("KeyError: 'label'")


def test_a_launcher_that_hangs_after_its_ranks_have_finished_is_found():
    launcher = script("""
        subprocess.run([sys.executable, "-c", ""], env={**os.environ, "LOCAL_RANK": "1"})
        threading.Event().wait()  # here
    """)
    assert "# here" in run("exec", "--hang-timeout=2", PYTHON, launcher, expect=124).err


def test_each_has_its_row_stack_and_curve():
    job = launch("""
        held = hold(100 if RANK == 1 else 1)
        child(idle); ready()
        if RANK == 2:
            wait_for("go")  # here
        else:
            wait_for("go")
    """)
    pids = job.marked(*READY)
    seen = job.until(lambda: [r["processes"] for r in rows(job)] == [2, 2, 2] and rows(job))
    assert [(row["rank"], row["pid"]) for row in seen] == list(enumerate(pids))
    assert [row["ram_bytes"] > 80 << 20 for row in seen] == [False, True, False]
    # Two ranks that poll are now and then at different lines.
    alike = "ranks 0-1 (2 of 3)"
    stacks = job.until(lambda: alike in (out := run("stacks", "--no-py-spy").out) and out)
    assert "# here" in stacks.split("rank 2 (")[1]
    curves = job.until(lambda: next(WORK.glob(".local/state/*/history/*/memory.jsonl"), None))
    job.until(lambda: any(len(json.loads(row)["kib"]) == 3 for row in lines_of(curves)))
    job.signal(signal.SIGTERM)
    assert job.code == 143 and not survivors()


def test_a_budget_for_the_whole_names_the_rank_that_grew():
    job = launch(f"ready(); wait_for(*{READY}); grow() if RANK == 1 else idle()", "--max-rss=300M")
    assert job.code == 137
    block = job.err[job.err.rindex("rankrun: ") :]
    assert "rank 1 (" in block and "the command went over its memory budget" in block
    assert "helper" not in block and "of 300 MiB" in block


def test_a_ranks_own_leak_is_named_at_the_recycle_and_renewing_is_not_promised():
    source = """
        RANK == 1 or idle()
        import torch
        held = []; os.makedirs("out", exist_ok=True)
        for step in torch.utils.data.DataLoader(range(1, 9999), None, num_workers=1):
            torch.ones(1, requires_grad=True).sum().backward()
            held.append(hold(1)); time.sleep(0.04)
            if step % 50 == 0:
                with open("out/last", "w") as file: file.write("x" * 100000)
    """
    flags = ["--max-rss=700M", "--renew-loaders-at=85%", "--recycle-at=90%", "--checkpoint-dir=out"]
    job = launch(source, *flags)
    job.until(lambda: "and restarts now" in job.err)
    recycle = next(block for block in job.err.split("rankrun: ") if "and restarts now" in block)
    assert "grows    held, a list" in recycle
    assert "will be renewed" not in job.err


def test_with_per_rank_each_has_the_budget():
    source = f"""
        held = hold(100); ready(); wait_for(*{READY}, "go")
        grow() if RANK == 2 else idle()
    """
    job = launch(source, "--max-rss=200M", "--per-rank")
    job.marked(*READY)
    job.until(lambda: [row["ram_budget_bytes"] for row in rows(job)] == [200 << 20] * 3)
    touch("go")
    assert job.code == 137 and not survivors()
    cause = report()["root_cause"]
    assert (cause["kind"], cause["rank"]) == ("rss_budget", 2)
    assert ") went over its memory budget" in cause["message"]


def test_with_per_rank_a_command_that_starts_none_is_its_own_rank():
    run("exec", "--max-rss=100M", "--per-rank", PYTHON, script("grow()"), expect=137)
    assert "add --max-rss" in run("exec", "--per-rank", "true", expect=2).err


@pytest.mark.parametrize("flags", [["--per-rank"], []])
def test_gpu_memory_is_each_ranks_own(flags):
    source = "use_gpu(400); ready(); wait_for('go'); use_gpu(2000 if RANK == 1 else 400); idle()"
    budget = "--max-vram=1G" if flags else "--max-vram=2G"
    job = launch(source, budget, *flags, env=simulated_gpus("gpu 8192 0"))
    job.marked(*READY)
    job.until(lambda: [row["vram_bytes"] for row in rows(job)] == [400 << 20] * 3)
    touch("go")
    assert job.code == 137 and report()["root_cause"]["rank"] == (1 if flags else 0)


def test_under_mp_spawn_a_rank_is_known_before_it_joins():
    source = """
        import torch.multiprocessing as mp
        def main(rank):
            mark(f"ready.{rank}"); wait_for("ready.0", "ready.1")
            {}["label"] if rank == 1 else idle()
        if __name__ == "__main__":
            mp.spawn(main, nprocs=2)
    """
    run("exec", "--report=report.json", PYTHON, script(source), expect=1)
    cause = report()["root_cause"]
    assert (cause["rank"], [str(cause["pid"])]) == (1, lines_of("ready.1"))
    assert cause["traceback"].endswith("KeyError: 'label'")
