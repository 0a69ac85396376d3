"""The pace of a job, rankrun profile, and telling jobs apart."""

import json
import re
import urllib.request
from pathlib import Path

import pytest
from harness import OLD_PYTHON, PYTHON, WORK, lines_of, report, run, script, start, status, touch

STARVED = """
    import torch
    class Slow(torch.utils.data.Dataset):
        def __len__(self): return 10**6
        def __getitem__(self, index):
            time.sleep(0.05)
            return torch.ones(4)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, batch in enumerate(torch.utils.data.DataLoader(Slow(), num_workers=1), 1):
        model(batch).sum().backward()
        if number % 2 == 0:
            optimizer.step(); mark("steps")
            if os.path.exists("go"): break
"""


def test_a_starved_job_is_told_so_once_and_shows_it_everywhere():
    job = start("--report=report.json", "--metrics-port=9400", script(STARVED, "job.py"))
    job.marked("steps")
    asked = run("profile", "--json", "--seconds=3", "--speedscope=stacks.json", status()["id"])
    profile = json.loads(asked.out)
    verdict = profile["verdict"]
    assert (verdict["kind"], Path(verdict["file"]).name, verdict["line"]) == ("loader", "job.py", 7)
    assert "raise num_workers" in verdict["advice"]
    assert sum(profile["shares"].values()) == pytest.approx(1)
    stacks = json.loads((WORK / "stacks.json").read_text())
    assert [one["name"] for one in stacks["profiles"]] == ["rank 0", "rank 0, loader workers"]
    assert "__getitem__ (job.py:7)" in [frame["name"] for frame in stacks["shared"]["frames"]]
    assert "job.py:7 in __getitem__: time.sleep(0.05)" in run("profile", "--seconds=1").out

    job.until(lambda: "waited for its loader" in job.err)
    assert re.search(r"\d+ steps, [\d.]+ a second, \d+% of the time waiting", run("status").out)
    metrics = urllib.request.urlopen("http://127.0.0.1:9400/metrics").read().decode()
    assert float(re.search(r"^rankrun_loader_wait_ratio (.*)", metrics, re.MULTILINE)[1]) > 1 / 3
    touch("go")
    assert job.code == 0 and job.err.count("\n") == 1
    pace = report()["pace"]
    assert pace["steps"] == len(lines_of("steps")) and 0 < pace["steps_per_second"] < 10.5
    assert f"{pace['steps']} steps, " in run("history", "last").out
    assert f"{pace['steps']} steps, " in Path(run("report").out.strip()).read_text()


@pytest.mark.parametrize("python", [PYTHON, OLD_PYTHON], ids=["2.14", "2.1"])
def test_a_step_is_counted_once_and_in_every_attempt(python):
    source = """
        import torch
        first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        optimizers = [torch.optim.SGD(first.parameters(), 1), torch.optim.Adam(second.parameters())]
        for _ in range(7):
            for _ in range(3): second(first(torch.ones(2))).sum().backward()
            for optimizer in optimizers: optimizer.step()
        @torch.jit.script
        def labelled(x):
            with torch.autograd.profiler.record_function("mine"): return x + 1
        assert labelled(torch.ones(1)) == 2
        label = torch.ops.profiler._record_function_enter_new
        assert label in torch.fx.node._side_effectful_functions
        sys.exit(1 - ATTEMPT)
    """
    run("--max-restarts=1", "--report=report.json", script(source), env={"PYTHON_EXEC": python})
    assert report()["pace"]["steps"] == 14


def test_the_first_step_with_a_closure_counts():
    source = """
        import torch
        weight = torch.nn.Parameter(torch.ones(1))
        optimizer = torch.optim.LBFGS([weight])
        def closure(): (loss := weight.square().sum()).backward(); return loss
        for _ in range(5): optimizer.step(closure)
    """
    run("--report=report.json", script(source))
    assert report()["pace"]["steps"] == 5


def test_what_cannot_be_profiled_says_why():
    assert "no job of yours" in run("profile", expect=1).err
    assert "use 1 to 3600" in run("profile", "--seconds=0", expect=2).err
    assert "does not exist" in run("profile", "--speedscope=no/such.json", expect=2).err
    job = start(script("ready(); idle()"))
    job.marked("ready.0")
    assert "imported PyTorch" in run("profile", "--seconds=1", expect=1).err


def test_two_worktrees_are_told_apart_and_one_id_serves_every_subcommand():
    source = script("mark('../up'); print('in', os.getcwd()); wait_for('go')")
    jobs = {}
    for name, gpus in ("old", "0,1"), ("new", "2"):
        (WORK / name).mkdir(mode=0o777)
        options = {"cwd": WORK / name, "env": {"CUDA_VISIBLE_DEVICES": gpus}}
        jobs[name] = start("--max-restarts=7", source, "two words", "x" * 300, **options)
        jobs[name].until(lambda: len(lines_of("up")) == len(jobs))
    shown = run("status").out
    assert "in ~/old, on GPUs 0,1\n" in shown and "in ~/new, on GPU 2\n" in shown
    assert "~/old" in run("stacks", expect=1).err
    rows = {name: re.search(rf".* ~/{name} .*", run("history").out)[0] for name in jobs}
    assert rows["old"].endswith(f"rankrun --max-restarts=7 {source} 'two words' {'x' * 300}")
    old, new = rows["old"].split()[0], rows["new"].split()[0]
    assert (
        run("status", old).out.startswith(f"job {old}  ") and f"job {old}" in run("stacks", old).out
    )
    run("stop", "--now", old)
    assert jobs["old"].code == 143
    assert run("logs", old).out == f"[0] in {WORK}/old\n" and run("report", old).out
    assert f"has ended; see rankrun history {old}" in run("status", old, expect=1).err
    last = run("history", "last").out
    assert last.startswith(f"job {old}") and f"a newer job is still running: {new}" in last
