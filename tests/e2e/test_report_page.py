"""The history under --log-dir, and the page that is made of it, as Chromium reads it."""

import json
import os
import random
import shutil
import signal

import pytest
from gpus import simulated_gpus
from harness import EXAMPLES, WORK, Process, run, script, start, until
from network import make_nodes, meeting_flags
from sandbox import mount_tmpfs

QUIET = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync"""
MEASURE = """<iframe id=f width=%d height=800 src="%s" onload="
    const d = f.contentDocument, all = s => [...d.querySelectorAll(s)];
    document.body.textContent = JSON.stringify({
        text: d.body.innerText, title: d.querySelector('h1').innerText,
        tags: [...new Set(all('*').map(e => e.localName))],
        wider: d.documentElement.scrollWidth > d.documentElement.clientWidth,
        plots: all('figure svg').length, thumbnails: all('.thumbnails svg').length,
        marks: ['restart', 'forecast', 'budget'].map(c => all('figure path.' + c).length),
        heights: ['own', 'helpers'].map(c => d.querySelector('path.' + c)?.getBBox().height),
    }).replace(/[<>&]/g, c => '\\\\u00' + c.charCodeAt(0).toString(16))"></iframe>"""


def chromium(*words):
    flags = ["--headless", "--no-sandbox", *QUIET.split(), f"--user-data-dir={WORK}/chromium"]
    browser = Process("chromium", *flags, "--allow-file-access-from-files", "--log-level=3", *words)
    assert browser.code == 0
    return browser.out


def page_of(*folders, width=1200, name=None):
    path = WORK / run("report", *folders).out.strip()
    (WORK / "measure.html").write_text(MEASURE % (width, path))
    dom = chromium("--dump-dom", f"file://{WORK}/measure.html")
    if name and "RANKRUN_TEST_SCREENSHOTS" in os.environ:
        chromium("--screenshot=shot.png", f"--window-size={width},1500", f"file://{path}")
        shutil.copy("shot.png", f"{os.environ['RANKRUN_TEST_SCREENSHOTS']}/{name}.png")
    return json.loads(dom.split("<body>")[1].split("</body>")[0])


def test_the_sawtooth_shows_that_the_loaders_leak():
    flags = ["--nproc=2", "--max-rss=520M", "--recycle-at=90%", "--log-dir=logs"]
    run(*flags, EXAMPLES / "recycle_leaky_loaders.py", "step", 190)
    page = page_of("logs", name="sawtooth")
    assert page["title"].startswith("The job succeeded, after") and not page["wider"]
    assert "The loaders or other helpers keep growing in 2 of 2 ranks" in page["text"]
    assert "own heaps" not in page["text"] and page["heights"][1] > 1.5 * page["heights"][0]
    assert page["plots"] == 2 and page["marks"][0] >= 2 and page["marks"][2] == 2


def test_nodes_make_one_page_and_a_scripts_text_stays_text():
    nodes = make_nodes("a", "b")
    evil = "</pre><script>document.title=1</script><img src=x onerror=alert(1)>&amp;\x01"
    job = script(f"""
        use_gpu(100)
        wait_for("end")
        if os.environ["RANK"] == "1": raise ValueError({evil!r})
        idle()
    """)
    run("--log-dir=logs/a", "--no-python", "true")
    flags = [*meeting_flags("c10d", nodes[0], 2), "--max-vram=1G", f"--rdzv-id={evil}"]
    gpus = simulated_gpus("gpu 2048 0")
    jobs = [
        node.start(*flags, f"--log-dir=logs/{node.name}", job, evil, env=gpus) for node in nodes
    ]
    until(
        lambda: (
            sum(",102400," in log.read_text() for log in WORK.glob("logs/*/*/memory.jsonl")) == 2
        )
    )
    (WORK / "end").write_text("\n")
    assert [one.code for one in jobs] == [1, 1]
    for folders in (["logs"], ["logs/a", "logs/b"]):
        page = page_of(*folders, width=500, name="nodes")
        assert page["title"].startswith("rank 1 (b, pid") and "2 ranks on a, b" in page["text"]
        assert page["text"].count(evil[:-1]) >= 4 and not {"script", "img"} & set(page["tags"])
        assert page["plots"] == 4 and not page["wider"]


def test_a_killed_run_keeps_its_history():
    job = start("--log-dir=logs", script("held = hold(80); idle()"))
    log = until(lambda: next(WORK.glob("logs/*/memory.jsonl"), None))
    until(
        lambda: (
            json.loads(log.read_text().splitlines()[-1])["kib"][0][0] > 80 << 10
            if log.read_text()
            else False
        )
    )
    job.signal(signal.SIGKILL)
    with log.open("a") as file:
        file.write('{"time": 17')
    html = run("report", "--output=-", "logs").out
    assert "has no verdict" in html and "peak 8" in html


def write_history(node, rows, version=1):
    """In format 1, which every release must read."""
    folder, noise = WORK / f"logs/{node}", random.Random(node)
    folder.mkdir(parents=True)
    began, month = 1.8e9, 30 * 86400
    forecast = {"of_vram": False, "limit": 40 << 30, "seconds": month / 3}
    events = [
        {
            "event": "run_started",
            "version": version,
            "run_id": "big",
            "host": f"node{node}",
            "command": "train.py",
            "time": began,
        },
        {"event": "attempt_started", "attempt": 1, "time": began + month / 4},
        {
            "event": "notice",
            "attempt": 1,
            "cause": {"rank": 300, "message": "it leaks"},
            "forecast": forecast,
            "time": began + month * 0.7,
        },
    ]
    del events[2 + (node == 300 // 8) :]
    (folder / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    with open(folder / "memory.jsonl", "w") as file:
        for row in range(rows):
            helpers = [
                (4 << 20) + (rank == 300) * (26 << 20) * row // rows
                for rank in range(8 * node, 8 * node + 8)
            ]
            kib = [
                [(8 << 20) + noise.randrange(1 << 18), one, 1 << 20, 0, 40 << 20, 0]
                for one in helpers
            ]
            print(
                json.dumps(
                    {
                        "time": began + month * row / rows,
                        "attempt": int(row > rows / 4),
                        "first_rank": 8 * node,
                        "kib": kib,
                    }
                ),
                file=file,
            )


def test_512_ranks_of_a_month_stay_readable():
    for node in range(64):
        write_history(node, 300)
    page = page_of("logs", "--output=big.html", name="512")
    assert (page["plots"], page["thumbnails"], page["marks"]) == (4, 512, [4, 1, 4])
    assert (
        "in 1 of 512 ranks" in page["text"]
        and "rank 300 node37" in page["text"]
        and not page["wider"]
    )
    assert (WORK / "big.html").stat().st_size < 2 << 20


def test_what_is_no_run_is_refused_with_the_fix():
    assert "give the job's --log-dir" in run("report", "nowhere", expect=2).err
    assert "there is no run in" in run("report", ".", expect=2).err
    write_history(0, 1, version=2)
    assert "a newer rankrun" in run("report", "logs", expect=2).err


def test_a_page_is_written_beside_its_own_job():
    for folder in ("older", "newer"):
        run(f"--log-dir={folder}", "--no-python", "true")
    assert run("report", "older", "newer").out == "newer/report.html\n"


@pytest.mark.parametrize("has_verdict", [True, False])
def test_totals_survive_the_trimming_of_a_long_history(has_verdict):
    rank = "ipcmk -M 4096 > /dev/null; printf %8000s x | tr ' ' x >&2; exit 1"
    flags = ["--max-restarts=600", "--max-backoff=0", "--redirects=2", "--log-dir=logs"]
    run(*flags, "--no-python", "sh", "-c", rank, expect=1)
    events = next(WORK.glob("logs/*/events.jsonl"))
    lines = events.read_text().splitlines(keepends=True)
    events.write_text("".join(line for line in lines if has_verdict or "job_ended" not in line))
    page = run("report", "logs", "-o", "-").out
    assert "in 601 segments" in page and "were trimmed" in page


def test_a_history_that_a_full_disk_cut_short_says_so():
    mount_tmpfs(WORK / "logs", "64k")
    job = script("os.system('cat /dev/zero > logs/fill'); raise KeyError('x' * 9000)")
    assert "history for rankrun report has gaps" in run("--log-dir=logs", job, expect=1).err
    page = run("report", "logs", "-o", "-").out
    assert "This history is incomplete" in page and "still running" not in page
