"""status, stacks and metrics of a running job."""

import json
import signal
import socket
import stat
from pathlib import Path

import pytest
from gpus import simulated_gpus
from harness import (
    AS_USER,
    PYTHON,
    RANKRUN,
    WORK,
    Process,
    lines_of,
    run,
    run_folders,
    script,
    start,
    touch,
    until,
)
from network import make_nodes, meeting_flags, read_url

ODD_ONE_OUT = """
    def with_the_others():
        wait_for("end")
    def astray():
        wait_for("end")
    mark(f"up.{os.environ['RANK']}")
    astray() if os.environ["RANK"] == "2" else with_the_others()
"""


def jobs(*arguments, **options):
    return json.loads(run("status", "--json", *arguments, **options).out)["jobs"]


def ranks_once(condition, *arguments):
    def sampled():
        ranks = jobs(*arguments)[0]["ranks"]
        return condition(ranks) and ranks

    return until(sampled)


def test_status_shows_each_rank_against_its_budgets():
    assert "no job of yours" in run("status").out
    job = script("""
        ready()
        if RANK == 2:
            sys.exit()
        if RANK == 0:
            child(lambda: (hold(60), idle()))
            use_gpu(300)
            while True: print(end=".")
        grow(step=2, pause=0.1)
    """)
    flags = ["--nproc=3", "--max-rss=2G", "--max-vram=50%", "--max-restarts=4", "-r1"]
    launcher = start(*flags, job, env=simulated_gpus("gpu 2048 0"))
    pids = launcher.marked("ready.0", "ready.1", "ready.2")
    busy, leaking, done = ranks_once(
        lambda ranks: ranks[1]["seconds_to_limit"] and ranks[0]["cpu_percent"]
    )
    assert [busy["pid"], leaking["pid"], done["pid"]] == pids
    assert (busy["processes"], busy["vram_bytes"], busy["vram_budget_bytes"]) == (
        2,
        300 << 20,
        1 << 30,
    )
    assert busy["helper_bytes"] >= 60 << 20 and busy["ram_budget_bytes"] == 2 << 30
    assert (
        leaking["trend_bytes_per_second"] > 0
        and leaking["seconds_since_output"] > busy["seconds_since_output"]
    )
    assert (done["state"], done["exit_code"], done["ram_bytes"]) == ("exited", 0, 0)
    text = run("status").out
    assert (
        "restarts 0/4" in text and "300M/1.0G" in text and "exit 0" in text and "\x1b" not in text
    )


def test_a_job_is_found_by_pid_id_or_command_and_only_by_its_owner():
    first = start("--master-port=0", "--rdzv-id=alpha", script("mark('a'); idle()", "one.py"))
    second = start("exec", "--", PYTHON, script("mark('b'); idle()", "two\x1b[31m.py"))
    first.marked("a", "b")
    assert len(jobs()) == 2 and "\x1b" not in run("status").out
    for wanted, job in ((first.pid, first), ("alp", first), ("two", second)):
        assert [one["pid"] for one in jobs(wanted)] == [job.pid]
    assert "no job of yours here has 'three'" in run("status", "three", expect=1).err
    assert "several jobs fit" in run("stacks", expect=1).err
    assert {stat.S_IMODE((folder / "control").stat().st_mode) for folder in run_folders()} == {
        0o600
    }
    if AS_USER:
        assert not jobs(user=4321, env={"RANKRUN_STATE_DIR": run_folders()[0].parent})
    first.signal(signal.SIGSTOP)
    assert jobs(first.pid)[0]["state"] == "not answering"


@pytest.mark.parametrize("backend", ["static", "etcd"])
def test_status_and_stacks_cover_all_nodes(backend):
    nodes = make_nodes("a", "b")
    flags = [*meeting_flags(backend, nodes[0], 2), "--nproc=2"]
    launchers = [
        node.start(*flags, f"--node-rank={n}", script(ODD_ONE_OUT, "job.py"))
        for n, node in enumerate(nodes)
    ]
    launchers[0].marked("up.0", "up.1", "up.2", "up.3")
    (job,) = jobs(launchers[0].pid)
    assert [(rank["rank"], rank["host"]) for rank in job["ranks"]] == list(enumerate("aabb"))

    def settled():
        out = run("stacks", launchers[0].pid).out
        return "ranks 0-1,3 (3 of 4)" in out and "in astray" in out and out

    text = until(settled)
    assert text.index("in with_the") < text.index("rank 2 (b, pid") < text.index("in astray")
    touch("end")
    assert [(one.code, one.err.count("URG")) for one in launchers] == [(0, 0)] * 2


def test_stacks_reach_a_python_under_a_wrapper_and_harm_nothing_else():
    job = script("""
        ready()
        began = time.monotonic()
        time.sleep(1)
        assert time.monotonic() - began >= 1
        wait_for("end")
    """)
    wrapper = (
        f"if [ $RANK = 0 ]; then {PYTHON} {job}; exit $?; fi; until [ -e end ]; do sleep 0.01; done"
    )
    launcher = start("--nproc=2", "--no-python", "sh", "-c", wrapper)
    (pid,) = launcher.marked("ready.0")
    for _ in range(20):
        python, shell = json.loads(run("stacks", "--json").out)["stacks"]
    assert python["pid"] == pid and python["frames"][-1]["function"] == "<module>"
    assert "runs no Python" in shell["problem"]
    touch("end")
    assert launcher.code == 0


@pytest.mark.skipif(not AS_USER, reason="py-spy may need root")
def test_py_spy_is_used_where_it_is_permitted():
    as_root = {**dict.fromkeys(AS_USER), "env": {"PATH": Path(PYTHON).parent}}
    start("--nproc=3", "--no-python-hook", script(ODD_ONE_OUT), **as_root).marked(
        "up.0", "up.1", "up.2"
    )
    until(lambda: "in astray" in run("stacks", **as_root).out)
    assert "no stack" in run("stacks", "--no-py-spy", **as_root).out


@pytest.mark.parametrize("columns, colour", [(80, True), (200, False)])
def test_the_live_view_fits_its_terminal(columns, colour):
    start("--nproc=30", "--max-rss=1G", "--no-python", "sleep", "999", "0" * 300)
    variables = {"LANG": "C.UTF-8", "SHELL": "/bin/sh", "NO_COLOR": None if colour else 1}

    def tmux(*words):
        process = Process("tmux", "-u", "-S", WORK / "tmux", *words, env=variables)
        assert process.code == 0
        return process.out

    tmux(
        "new",
        "-d",
        "-x",
        columns,
        "-y",
        24,
        f"trap : INT; {RANKRUN} status --watch; echo left $?; cat",
    )
    lines = until(lambda: "▁▁" in (screen := tmux("capture-pane", "-p")) and screen).splitlines()
    assert lines[0].startswith("job ") and lines[0].endswith("...") and len(lines[0]) == columns
    assert {"RANK", "STATE", "RAM", "TREND", "LIMIT", "QUIET"} <= set(lines[3].split())
    assert all("/1.0G" in line for line in lines[4:21]) and "and 13 ranks" in lines[21]
    assert ("\x1b[" in tmux("capture-pane", "-pe")) == colour
    tmux("send-keys", "C-c")
    until(lambda: "left 0" in tmux("capture-pane", "-p"))


def test_prometheus_accepts_and_scrapes_the_metrics():
    flags = [
        "--nproc=2",
        "--max-rss=1G",
        "--master-port=0",
        '--rdzv-id=a"b\\c\nd',
        "--metrics-port=9400",
    ]
    job = start(*flags, script("held = hold(50); ready(); idle()"))
    job.marked("ready.0", "ready.1")
    (WORK / "metrics").write_text(read_url("http://127.0.0.1:9400/metrics"))
    assert Process("promtool", "check", "metrics", stdin=open(WORK / "metrics")).code == 0
    target = {
        "job_name": "x",
        "scrape_interval": "1s",
        "static_configs": [{"targets": ["127.0.0.1:9400"]}],
    }
    (WORK / "prometheus.yml").write_text(json.dumps({"scrape_configs": [target]}))
    Process(
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:9090",
    )

    def ask(query):
        answer = read_url("http://127.0.0.1:9090/api/v1/query", f"query={query}".encode())
        return answer and json.loads(answer)["data"]["result"]

    until(lambda: len(ask("rankrun_rank_memory_bytes>5e7")) == 2)
    assert ask("rankrun_job_info")[0]["metric"]["run_id"] == 'a"b\\c\nd'


def test_the_health_port_is_on_loopback_unless_told_and_outlasts_bad_clients():
    make_nodes()
    job = script("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ready(); wait_for(f"end.{RANK}"); sys.exit(1)
    """)
    launcher = start(
        "--nproc=2",
        "--metrics-port=0.0.0.0:9400",
        job,
        env={"TORCHELASTIC_HEALTH_CHECK_PORT": 9401},
    )
    launcher.marked("ready.0", "ready.1")
    stalled = [socket.create_connection(("127.0.0.1", 9401)) for _ in range(200)]
    for connection, junk in zip(
        stalled, [b"G", b"\0\xff" * 50, b"GET /" + b"x" * 50000, b""] * 50, strict=True
    ):
        connection.sendall(junk)
    assert read_url("http://127.0.0.1:9401/health") == read_url("http://10.7.0.254:9400/") == "ok\n"
    assert not read_url("http://10.7.0.254:9401/health")
    assert "port 9400 is in use" in run("--metrics-port=9400", job, expect=125).err
    touch("end.0")
    until(lambda: not read_url("http://127.0.0.1:9401/health"))
    assert 'rankrun_rank_up{rank="0",local_rank="0"} 0' in read_url("http://127.0.0.1:9401/metrics")


def test_stacks_too_long_for_one_etcd_request_still_arrive():
    nodes = make_nodes("a", "b")
    source = """
        dive = "def dive(n): dive(n - 1) if n else (mark('deep'), idle())"
        exec(compile(dive, "f" * 480, "exec"))
        dive(95)
    """
    flags = [*meeting_flags("etcd-v2", nodes[0], 2), "--nproc=14"]
    jobs = [node.start(*flags, script(source)) for node in nodes]
    jobs[0].until(lambda: len(lines_of("deep")) == 28)
    assert run("stacks", "--json", jobs[0].pid).out.count('"host": "b"') == 14
