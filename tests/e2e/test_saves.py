"""--checkpoint-dir, and what --recycle-at says without it."""

import json
import os
import signal

import pytest
from harness import JOBS, PYTHON, WORK, lines_of, outsider, report, run, script, start, touch

WATCH = ["--checkpoint-dir=out", "--report=report.json"]
SAVE = """
    def save(name, pause=lambda: None, mib=1):
        os.makedirs(f"out/{name}", exist_ok=True)
        for part in ("model.bin", "optimizer.bin"):
            with open(f"out/{name}/{part}", "wb") as file:
                file.write(bytes(mib * MIB)); file.flush()
                if part == "optimizer.bin": pause()
        mark("saved", name)
"""


def job_of(source):
    return script(SAVE + "\n".join("    " + line.strip() for line in source.splitlines()))


def status():
    jobs = json.loads(run("status", "--json").out)["jobs"]
    return jobs[0] if jobs else {}


@pytest.mark.parametrize("framework, ranks", [("trainer", 2), ("lightning", 1)])
def test_an_unmodified_job_that_leaks_finishes_and_repeats_few_steps(framework, ranks):
    flags = [*WATCH, "--max-rss=800M", "--recycle-at=90%", f"--nproc={ranks}"]
    job = run(*flags, JOBS / "leaking_framework.py", framework, "rank", 320)
    assert report()["recycles"] >= 1 and "SIGUSR1" not in job.err
    assert 320 <= len(lines_of("steps.0")) < 320 * 1.05
    assert report()["saves"]["count"] >= 8 and "the last save was" in job.err


LEAK = """
    held, step = [], int(open("out/step").read()) if {resumes} and os.path.exists("out/step") else 0
    os.makedirs("out", exist_ok=True)
    while step < 300 and not os.path.exists("go"):
        step += 1; held.append(hold({leaks})); time.sleep(0.04)
        if step % 50 == 0 and os.environ.get("RANK") == "0":
            with open("out/step", "w") as file: file.write(str(step))
"""


def test_a_job_that_does_not_resume_is_not_recycled_again():
    source = LEAK.format(resumes=False, leaks=1).replace(
        '"out/step", "w"', 'f"out/{os.getpid()}", "w"'
    )
    job = run(*WATCH, "--max-rss=200M", "--recycle-at=90%", script(source), expect=137)
    assert "has not resumed" in job.err and report()["recycles"] == 1


@pytest.mark.parametrize(
    "change",
    [
        "torch.save(step, 'out/last.pt')",
        "torch.save(step, 'out/tmp'); os.replace('out/tmp', 'out/last.pt')",
        "os.system('rm -f out/last.pt'); torch.save(step, 'out/last.pt')",
    ],
)
def test_a_restart_that_has_not_resumed_is_stopped_before_it_changes_the_save(change):
    source = f"""
        import torch
        os.makedirs("out", exist_ok=True)
        signal.signal(signal.SIGTERM, lambda *_: None)
        with open("out/config.json", "w+") as file: file.write("{{}}")
        open("out/config.json").read()
        for step in range(1, 36):
            torch.ones(1, requires_grad=True).sum().backward()
            if step % 10 == 0: {change}
        sys.exit(1)
    """
    job = run(*WATCH, "--max-restarts=3", script(source), expect=125)
    assert "stopped before it changed out/last.pt" in job.err and report()["restarts"] == 1
    assert report()["root_cause"]["kind"] == "not_resumed"
    assert outsider("import torch; assert torch.load('out/last.pt') == 30").code == 0


def test_a_second_job_with_the_same_folder_is_told_of_the_first():
    first = start(*WATCH, script("ready(); wait_for('go')", "first.py"))
    first.marked("ready.0")
    first.until(lambda: "first.py" in run("history").out)
    second = start("--checkpoint-dir=./out/", script("wait_for('go')"))
    second.until(lambda: "another running job saves in ./out/ too" in second.err)
    touch("go")
    assert (first.code, second.code) == (0, 0) and f"pid {first.pid} " in second.err
    assert "another" not in run(*WATCH, script("")).err


def test_without_a_state_folder_the_job_runs_and_is_told_what_is_off():
    job = run(*WATCH, job_of("save('one')"), env={"RANKRUN_STATE_DIR": "/proc/none"})
    assert "--checkpoint-dir is off" in job.err and lines_of("saved") == ["one"]


def test_one_nodes_save_serves_the_node_that_leaks():
    source = script(LEAK.format(resumes=True, leaks="int(os.environ['RANK'])"))
    flags = ["--nnodes=2", "--master-port=29511", "--max-rss=200M", "--recycle-at=90%"]
    nodes = [start(*flags, *WATCH, f"--node-rank={rank}", source) for rank in (0, 1)]
    assert [node.code for node in nodes] == [0, 0] and report()["recycles"] >= 1
    assert all("the last save was" in node.err for node in nodes)


@pytest.mark.parametrize("by", ["signal", "failure"])
def test_a_stop_lets_a_save_finish(by):
    source = """
        RANK and (wait_for("fail"), sys.exit(3))
        save("one", lambda: (ready(), wait_for("go"))); idle()
    """
    job = start(*WATCH, "--nproc=2", "--shutdown-timeout=1h", job_of(source))
    job.marked("ready.0")
    status()
    job.signal(signal.SIGTERM) if by == "signal" else touch("fail")
    job.until(lambda: "a save is in progress" in job.err)
    touch("go")
    assert job.code == (143 if by == "signal" else 3) and lines_of("saved") == ["one"]
    assert report()["saves"]["last"] == "out/one" and not report()["saves"]["torn"]


def test_a_torn_save_is_named_and_again_when_a_restart_dies_on_it():
    source = """
        ATTEMPT and (open("out/two/optimizer.bin").read(), sys.exit(4))
        save("one"); wait_for("go"); save("two", lambda: os.kill(os.getpid(), 9))
    """
    job = start(*WATCH, "--max-restarts=1", job_of(source))
    job.until(lambda: status().get("saves"))
    assert "saved " in run("status").out
    touch("go")
    assert job.code == 4 and job.err.count(": out/two/optimizer.bin\n") == 2
    assert job.err.count("ago: out/one") == 2 and "this attempt has read from it" in job.err
    assert sorted(os.listdir(WORK / "out/two")) == ["model.bin", "optimizer.bin"]


def test_a_save_that_outlasts_the_grace_is_torn_and_may_have_replaced_the_last():
    source = "save('last'); wait_for('go'); save('last', lambda: (ready(), idle()))"
    job = start(*WATCH, "--shutdown-timeout=1", job_of(source))
    job.until(lambda: status().get("saves"))
    touch("go")
    job.marked("ready.0")
    job.signal(signal.SIGTERM)
    assert job.code == 143 and report()["saves"]["torn"] == ["out/last/optimizer.bin"]
    assert "has written over it" in job.err


def test_a_save_that_replaces_the_last_outlasts_the_grace_while_it_gets_further():
    source = """
        save('last'); wait_for('go')
        file = open("out/last/model.bin", "wb", 0); ready()
        wait_until(lambda: file.write(b"x" * 99) and os.path.exists("enough"))
        file.close(); mark("closed"); idle()
    """
    job = start(*WATCH, "--shutdown-timeout=2", job_of(source))
    job.until(lambda: status().get("saves"))
    touch("go")
    job.marked("ready.0")
    job.signal(signal.SIGTERM)
    job.until(lambda: "is writing over the last one" in job.err)
    touch("enough")
    assert job.code == 143 and lines_of("closed")


def test_logs_and_a_strangers_files_are_not_saves():
    source = """
        os.makedirs("out"); log = open("out/notes.txt", "a"); log.write("x"); log.flush()
        open("out/metrics.csv", "w").write("x"); ready(); wait_for("saved")
    """
    job = start(*WATCH, job_of(source))
    job.marked("ready.0")
    assert outsider(SAVE + "    save('theirs')").code == 0
    assert job.code == 0 and report()["saves"]["count"] == 0 and "has made no save" in job.err


@pytest.mark.parametrize(
    "how, name",
    [
        ("torch.save(state, 'link/a.pt')", "a.pt"),
        ("torch.save(state, '/tmp/a'); __import__('shutil').move('/tmp/a', 'link/a.pt')", "a.pt"),
        ("torch.save(state, 'link/a.tmp'); os.rename('link/a.tmp', 'link/a.pt')", "a.pt"),
        (
            "import safetensors.torch as s; s.save_file(state, 'link/a.safetensors')",
            "a.safetensors",
        ),
        ("import torch.distributed.checkpoint as d; d.save(state, checkpoint_id='link/5')", "5"),
        ("save('tmp-5'); os.rename('out/tmp-5', 'out/5')", "5"),
        ("os.system('cp /bin/sh link/copy')", "copy"),
        ("torch.save(state, 'a.pt'); os.system('mv a.pt link')", "a.pt"),
        ("torch.save(state, 'a.pt'); os.link('a.pt', 'link/a.pt')", "a.pt"),
        ("os.makedirs('5/a'); os.system('cp /bin/sh 5/a'); os.rename('5', 'out/5')", "5/a/sh"),
    ],
)
def test_a_save_is_seen_whatever_writes_it(how, name):
    source = "import torch; os.mkdir('out'); os.symlink('out', 'link')"
    source += f"; state = {{'w': torch.ones(9)}}; {how}"
    run("exec", *WATCH, "--log-dir=logs", "--", PYTHON, job_of(source))
    assert (report()["saves"]["count"], report()["saves"]["last"]) == (1, f"out/{name}")


@pytest.mark.parametrize("handles", [False, True])
def test_without_it_a_missing_handler_is_told_at_the_first_step(handles):
    source = f"""
        import torch
        if {handles}: signal.signal(signal.SIGUSR1, lambda *_: None)
        torch.ones(1, requires_grad=True).sum().backward(); wait_for("go")
    """
    job = start("--max-rss=4G", "--recycle-at=90%", "--log-dir=logs", script(source))
    job.until(
        lambda: any("steps_began" in log.read_text() for log in WORK.glob("logs/**/events.jsonl"))
    )
    touch("go")
    assert job.code == 0 and ("no rank handles SIGUSR1 so far" in job.err) != handles


def test_the_stacks_are_shown_when_the_checkpoint_timeout_runs_out():
    source = """
        def deadlocked_save(*_): idle()
        signal.signal(signal.SIGUSR1, deadlocked_save)
        if os.environ["RANKRUN_ATTEMPT"] == "0": grow(up_to=120)
    """
    job = run("--max-rss=200M", "--recycle-at=50%", "--checkpoint-timeout=3", script(source))
    assert "did not exit after the checkpoint signal" in job.err and "deadlocked_save" in job.err
