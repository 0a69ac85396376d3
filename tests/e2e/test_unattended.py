"""--unattended on one node: what follows from each cause, and the saves that a restart finds."""

import http.server
import json
import os
import re
import shutil
import signal

import pytest
from gpus import cards, simulated_gpus
from harness import (
    JOBS,
    PYTHON,
    ROOT,
    WORK,
    kill_launcher_and_keepers,
    lines_of,
    outsider,
    report,
    run,
    script,
    start,
    status,
    survivors,
    touch,
    until,
)
from sandbox import mount_tmpfs

MANUAL = (ROOT / "docs/unattended.md").read_text()
FLAGS = "--unattended", "--report=report.json", "--max-backoff=0"
SAVING = *FLAGS, "--checkpoint-dir=out"
# It needs no PyTorch. A save is 1 MiB, and begins with its step.
SAVES = """
    from pathlib import Path
    os.makedirs("out", exist_ok=True)
    def save(step, then=lambda: None):
        time.sleep(0.15)
        with open("out/ckpt.pt", "wb") as file:
            file.write(b"%8d" % step)
            file.flush()
            then()
            file.write(bytes(MIB))
    def load():
        data = Path("out/ckpt.pt").read_bytes() if os.path.exists("out/ckpt.pt") else None
        assert data is None or len(data) > MIB, "it is torn"
        mark("resumed", int(data[:8]) if data else 0)
        return int(data[:8]) if data else 0
"""


def actions():
    return [attempt["action"] for attempt in report()["history"]]


def test_dry_run_shows_what_it_stands_for_and_the_users_flags_win():
    line = (
        *SAVING,
        "--hang-timeout=1h",
        "--renew-loaders-at=off",
        "--resume-args",
        "--resume\xa0{last_save}",
        script(""),
    )
    rows = [row.split() for row in run("--dry-run", *line).out.splitlines()]
    settings = {row[0]: (row[1], row[3]) for row in rows if len(row) > 3}
    assert settings["--hang-timeout"] == ("1h", "command")
    for flag, value in ("max-restarts", "5"), ("preload", "auto"), ("recycle-at", "auto"):
        assert settings[f"--{flag}"] == (value, "--unattended")
    assert ["#", *"and once there is a save: --resume '{last_save}'".split()] in rows
    assert "preload" not in run("--dry-run=yaml", *line).out
    assert "restarts are cold" in run("exec", "--unattended", "--", "true").err
    assert "--checkpoint-dir" in run("--resume-args=-r", script(""), expect=2).err
    assert "write {last_save}" in run(*SAVING, "--resume-args={lastsave}", "x.py", expect=2).err


def test_the_same_error_twice_ends_the_job_and_a_plain_max_restarts_retries_it():
    typo = script("print(lerning_rate)")
    assert "the same error came twice" in run(*FLAGS, typo, expect=1).err
    assert report()["attempts"] == 2
    run("--max-restarts=3", "--max-backoff=0", "--report=report.json", typo, expect=1)
    assert report()["attempts"] == 4


@pytest.mark.parametrize(
    ("fault", "code"), [("os.kill(os.getpid(), 9)", 137), ("raise ConnectionResetError()", 1)]
)
def test_a_fault_that_may_pass_gets_the_whole_allowance(fault, code):
    assert "none left of 5 in a row" in run(*FLAGS, script(fault), expect=code).err
    assert report()["attempts"] == 6


def test_saves_refill_the_allowance():
    job = script(
        SAVES
        + """
    for step in range(load() + 1, 13):
        save(step)
        assert ATTEMPT <= int(os.environ["TORCHELASTIC_MAX_RESTARTS"])
        if step % 3 == 0: raise ValueError("a bad batch")
    """
    )
    ended = run(*SAVING, "--max-restarts=1", job)
    assert lines_of("resumed") == ["0", "3", "6", "9", "12"] and os.listdir("out") == ["ckpt.pt"]
    assert "4 times in all" in ended.err and " running, " in ended.err
    assert ended.err.splitlines()[-1] in run("history", "last").out
    time = report()["time"]
    assert time["training_seconds"] > 12 * 0.15 and time["hung_seconds"] == 0
    assert json.loads(run("history", "--json", "last").out)["runs"][0]["time"] == time


def test_more_steps_than_before_are_progress():
    job = script("""
        import torch
        for step in range([10, 20, 30, 30, 99][ATTEMPT]):
            torch.ones(1, requires_grad=True).backward()
        raise ValueError("a bad batch")
    """)
    run(*FLAGS, "--max-restarts=2", job, expect=1)
    assert report()["attempts"] == 4


TORCH_SAVES = """
    import torch
    os.makedirs("out", exist_ok=True)
    def train(): [torch.ones(1, requires_grad=True).backward() for _ in range(5)]; time.sleep(0.1)
    def save(name, epoch, size=MIB // 4): torch.save([epoch, torch.zeros(size)], f"out/{name}.pt")
    def load(name): return torch.load(f"out/{name}.pt")[0] if os.listdir("out") else 0
"""


def test_a_save_in_an_error_handler_that_gets_no_further_is_no_progress():
    job = script(
        TORCH_SAVES
        + """
    epoch = load("ckpt")
    try:
        while True:
            train()
            if epoch == 2: raise ValueError("a bad sample")
            save("ckpt", epoch := epoch + 1)
    finally:
        save("ckpt", epoch)
    """
    )
    assert "the same error came twice" in run(*SAVING, job, expect=1).err
    assert report()["attempts"] == 3


def test_whole_last_saves_stay_though_the_job_then_fails():
    job = script(
        TORCH_SAVES
        + """
    for epoch in range(4):
        train(); save("last", epoch)
        if epoch < 3: save("best", epoch)
    mark("listed", sorted(os.listdir("out")))
    save("best", 9, size=9999)
    raise KeyError("a typo")
    """
    )
    assert "set aside" not in run(*SAVING, "--max-restarts=0", job, expect=1).err
    assert lines_of("listed") == ["['best.pt', 'last.pt']"]
    assert outsider(TORCH_SAVES + "    assert (load('last'), load('best')) == (3, 9)").code == 0


def test_a_kill_in_mid_save_leaves_the_save_before_it():
    job = script(
        SAVES
        + """
    for step in range(load() + 1, 6):
        save(step, lambda: step == 4 and ATTEMPT == 0 and os.kill(os.getpid(), 9))
        os.chmod("out/ckpt.pt", 0o640) if step == 1 else None
    """
    )
    assert "the save before it is back as out/ckpt.pt" in run(*SAVING, job).err
    assert lines_of("resumed") == ["0", "3"]
    (torn,) = set((WORK / "out").iterdir()) - {WORK / "out/ckpt.pt"}
    assert int(torn.read_bytes()) == 4 and os.stat("out/ckpt.pt").st_mode & 0o777 == 0o640


def test_half_of_a_first_save_is_set_aside_and_is_not_resumed_from():
    job = script(
        TORCH_SAVES
        + """
    mark("given", sys.argv[1:])
    train(); save("rank0", 1)
    with open("out/rank1.pt", "wb") as file:
        ATTEMPT or os.kill(os.getpid(), 9)
    """
    )
    assert "set aside as out/.rank0.pt" in run(*SAVING, "--resume-args=-r", job).err
    assert lines_of("given") == ["[]", "[]"]


def test_the_next_run_finds_the_save_that_a_killed_one_was_writing_over():
    job = script(
        SAVES
        + """
    for step in range(load() + 1, 4):
        save(step, lambda: step == 2 and not os.path.exists("ready.0") and (ready(), idle()))
    """
    )
    first = start(*SAVING, job)
    first.marked("ready.0")
    kill_launcher_and_keepers(first)
    until(lambda: not survivors())
    run(*SAVING, job)
    assert lines_of("resumed") == ["0", "1"]


def test_a_disk_with_room_for_one_save_is_not_filled_by_keeping_another():
    mount_tmpfs(WORK / "out", "1600k")
    job = run(*SAVING, script(SAVES + "\n    for step in range(4): save(step)"))
    assert job.err.count("no room for both") == 1 and report()["attempts"] == 1


def test_a_kept_save_leaves_room_for_the_file_after_it():
    mount_tmpfs(WORK / "out", "2600k")
    source = "    for epoch in range(3): train(); save('last', epoch)\n    save('best', 3)"
    run(*SAVING, script(TORCH_SAVES + source))
    assert report()["attempts"] == 1 and sorted(os.listdir("out")) == ["best.pt", "last.pt"]


def test_a_full_disk_is_waited_for():
    mount_tmpfs(WORK / "out", "4m")
    (WORK / "out/others.log").write_bytes(bytes(4000 << 10))
    job = start(*SAVING, script(TORCH_SAVES + "    mark('began'); train(); save('ckpt', 1)"))
    job.until(lambda: "has 1.0 MiB free, or else in 10 min" in job.err, "the wait")
    assert status()["attempts"] == 1
    (WORK / "out/others.log").unlink()
    assert job.code == 0 and len(lines_of("began")) == 2
    assert report()["time"]["waiting_seconds"] > 0


def test_a_gpu_that_a_stranger_holds_is_waited_for():
    env = simulated_gpus(*cards(1), "process 0 1 9000 compute 0")
    busy = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
    job = start(*FLAGS, script(f"if ATTEMPT == 0: raise RuntimeError({busy!r})"), env=env)
    job.until(lambda: "once others have freed the GPU" in job.err, "the wait")
    assert status()["attempts"] == 1
    simulated_gpus(*cards(1))
    assert job.code == 0


BREAKS_GPU_1 = """
    seen = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    gpu = int(seen.split(",")[RANK])
    mark(f"saw.{RANK}", seen)
    wait_for("saw.0", "saw.1")
    if gpu == 1: raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
"""


def test_a_bad_gpu_gives_way_to_an_idle_one_that_the_job_may_use():
    env = simulated_gpus(*cards(4), "process 3 1 500 compute 0")
    run(*FLAGS, "--nproc=2", script(BREAKS_GPU_1), env=env)
    assert lines_of("saw.0") == ["0,1,2,3", "0,2"]
    assert "with GPU 2 of " in actions()[0]
    env["CUDA_VISIBLE_DEVICES"] = "0,1"
    job = run(*FLAGS, "--nproc=2", script(BREAKS_GPU_1), env=env, expect=1)
    assert report()["attempts"] == 1 and "ECC error, and no spare is at hand" in job.err


def test_a_leak_is_recycled_before_the_node_runs_out_and_a_large_rank_is_left_alone():
    job = script(
        SAVES
        + """
    held = [hold(250 if RANK == 0 else 0)]
    for step in range(load() + 1, int(sys.argv[1])):
        held.append(hold(int(sys.argv[2]) if RANK == 0 else 0))
        save(step) if RANK == 0 else time.sleep(0.15)
        time.sleep(1)
    """
    )
    slurm = {"SLURM_JOB_ID": "1", "SLURMD_NODENAME": "a", "SLURM_MEM_PER_NODE": "400"}
    run(*SAVING, "--nproc=2", job, 7, 0, env=slurm)
    assert report()["attempts"] == 1
    assert "nearly fill the node's memory" in run(*SAVING, job, 24, 12, env=slurm).err
    assert report()["recycles"] > 0 == report()["restarts"]


def test_the_hang_timeout_is_learnt():
    job = script("""
        for step in range(20):
            os.utime(os.environ["RANKRUN_HEARTBEAT"])
            time.sleep(0.1)
        if ATTEMPT == 0: idle()
    """)
    assert "learnt from the job's pace" in run(*FLAGS, job).err
    assert report()["time"]["hung_seconds"] >= 120


RECIPES = {
    "nanogpt": "--init_from=resume",
    "timm": "--resume {last_save}",
    "mmengine": "--resume {last_save}",
    "trainer": "--resume_from_checkpoint {last_save}",
    "lightning": "--ckpt_path {last_save}",
}


@pytest.mark.parametrize("style", RECIPES)
def test_resume_args_come_once_there_is_a_save_of_this_run_or_an_earlier_one(style):
    recipe = RECIPES[style]
    assert f"`{recipe}`" in MANUAL
    flags = *SAVING, "--resume-args", recipe
    command = ("exec", *flags, "--", PYTHON) if style == "lightning" else flags
    for step in 3, 12, 25:
        touch(f"fail.{step}")
    run(*command, JOBS / "told_to_resume.py", style, env={"RANKRUN_MAX_RESTARTS": 0}, expect=1)
    run(*command, JOBS / "told_to_resume.py", style)
    ranges = (1, 3), (1, 12), (11, 25), (21, 41)
    assert lines_of("steps") == [str(step) for ends in ranges for step in range(*ends)]
    (WORK / "steps").unlink()
    run(*command, JOBS / "told_to_resume.py", style)
    assert len(lines_of("steps")) <= 1


def test_restart_and_stop_come_just_after_a_save():
    body = (
        SAVES
        + """
    import own_code
    mark("code", own_code.VERSION)
    step = load()
    while True:
        wait_until(lambda: os.path.exists(f"go.{step + 1}"))
        save(step := step + 1)
        mark("saved", step)
    """
    )
    (WORK / "own_code.py").write_text("VERSION = 1")
    for step in 1, 2:
        touch(f"go.{step}")
    job = start("--checkpoint-dir=out", "--report=report.json", script(body))
    job.until(lambda: status()["saves"] == 2 if lines_of("saved") else False)
    (WORK / "own_code.py").write_text("VERSION = 22")
    assert "restarts just after its next save under out" in run("restart").out
    if os.getuid() == 0:
        root = {"user": 0, "group": 0, "env": {"RANKRUN_STATE_DIR": "/tmp/rankrun-65534"}}
        assert start("stop", "--now", **root).code == 1
    touch("go.3")
    job.until(lambda: lines_of("resumed") == ["0", "3"], "the restart")
    run("restart", "--now", job.pid)
    job.until(lambda: len(lines_of("resumed")) == 3, "the second restart")
    run("stop")
    touch("go.4")
    assert job.code == 128 + signal.SIGTERM and "stopped by rankrun stop" in job.err
    assert lines_of("code") == ["1", "22", "22"] and lines_of("saved")[-1] == "4"
    assert (report()["attempts"], report()["restarts"]) == (3, 0)


def test_without_a_checkpoint_dir_an_order_needs_now():
    job = start(script("ready(); idle()"))
    job.marked("ready.0")
    assert "add --now" in run("stop", expect=1).err
    run("stop", "--now")
    assert job.code == 143 and "no job of yours" in run("restart", expect=1).err


NOTES = 'echo "$RANKRUN_EVENT $RANKRUN_EXIT_CODE $RANKRUN_SKIPPED" >>told; cat >>blocks'


def test_notify_gets_the_block_as_text_and_is_limited():
    job = script("if ATTEMPT < 7: raise ValueError('$(touch ran) `touch ran`')")
    run("--max-restarts=9", "--max-backoff=0", "--notify", NOTES, job)
    assert sorted(lines_of("told")) == ["finished 0 2"] + ["restarted  0"] * 5
    assert "$(touch ran)" in (WORK / "blocks").read_text() and not (WORK / "ran").exists()


def test_notify_can_neither_hold_nor_fail_the_job():
    job = script("sys.exit(ATTEMPT == 0)")
    assert "took too long" in run("--max-restarts=1", "--notify=sleep 999 | cat", job).err
    until(lambda: not survivors())
    assert "status 127" in run("--max-restarts=1", "--notify=no-such-mailer", job).err


@pytest.mark.skipif(not shutil.which("jq") or not shutil.which("curl"), reason="needs jq and curl")
def test_the_recipe_for_slack_posts_the_block_as_json():
    posted = []

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    server = http.server.HTTPServer(("127.0.0.1", 0), Webhook)
    recipe = re.search("--notify '(jq .*)' train.py", MANUAL)[1]
    env = {"SLACK_WEBHOOK": f"http://127.0.0.1:{server.server_port}/"}
    job = start("--notify", recipe, script("raise ValueError('a \"quoted\" batch')"), env=env)
    server.handle_request()
    assert job.code == 1 and 'ValueError: a "quoted" batch' in posted[0]["text"]
