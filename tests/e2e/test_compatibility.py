"""What each release wrote still opens, and what it accepted is still accepted.

A folder of tests/fixtures is named after the commit that wrote its files.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from harness import ROOT, UID, kill_launcher_and_keepers, leftovers, run, run_folders, script, start

RELEASES = sorted((ROOT / "tests/fixtures").glob("[0-9a-f]" * 7))


def each_release_with(name):
    """A release has the files of those formats that began with it."""
    releases = [release for release in RELEASES if (release / name).exists()]
    return pytest.mark.parametrize("release", releases, ids=lambda path: path.name)


def paths_in(value, prefix=""):
    """Every field of a JSON value that has one, with its type."""
    if isinstance(value, dict):
        return {path for key, inner in value.items() for path in paths_in(inner, f"{prefix}.{key}")}
    if isinstance(value, list):
        return {path for inner in value for path in paths_in(inner, prefix + "[]")}
    return set() if value is None else {f"{prefix} {type(value) is str}"}


@each_release_with("help.txt")
def test_its_flags_and_keys_are_all_still_there(release):
    def flags_in(text):
        return set(re.findall(r"^  (?:-\w, )?(--[a-z-]+)", text, re.M))

    old_flags = flags_in((release / "help.txt").read_text())
    assert len(old_flags) > 50 and old_flags <= flags_in(run("--help").out)
    old_keys = json.loads((release / "job.schema.json").read_text())["properties"]
    assert old_keys.keys() <= json.loads(run("--print-schema").out)["properties"].keys()


@each_release_with("leaky.yaml")
def test_its_job_files_load(release):
    Path("train.py").touch()
    for name in ("leaky.yaml", "workstation.yaml"):
        shutil.copy(release / name, name)
        assert "train.py" in run(f"--config={name}", "--nproc=1", "--dry-run=yaml").out


@each_release_with("past-runs")
def test_its_past_run_is_shown_whole(release):
    shutil.copytree(release / "past-runs", "state/rankrun/history")
    shown = run("history", "last", env={"XDG_STATE_HOME": Path("state").resolve()}).out
    (ending,) = release.glob("past-runs/*/ending.json")
    assert shown.endswith(json.loads(ending.read_text())["text"] + "\n")
    assert "exit status 3" in shown and "line 2, in read_label" in shown


@each_release_with("history")
def test_its_history_makes_a_whole_page(release):
    page = run("report", release / "history", "-o", "-").out
    for text in ("KeyError: &#39;loss&#39;", "2 attempts", "2 ranks on node0", "in 4 segments"):
        assert text in page
    assert "incomplete" not in page


@each_release_with("report.json")
def test_todays_report_has_every_field_of_its_report(release):
    job = script("""
        from ipclib import *
        closed_shm(f"batch{RANK}"); mark(f"made.{RANK}.{ATTEMPT}"); wait_for(f"made.0.{ATTEMPT}")
        if RANK == 1: raise KeyError("loss")
        idle()
    """)
    run("--nproc=2", "--max-restarts=1", "--log-dir=logs", "--report=new.json", job, expect=1)
    old, new = (
        json.loads(path.read_text()) for path in (release / "report.json", Path("new.json"))
    )
    assert paths_in(old) <= paths_in(new)


@each_release_with("run")
def test_its_dead_run_is_cleaned(release):
    """The numbers that name this boot and these files are put in; the rest is as it was written."""
    job = start(script("ready(); idle()"))
    job.marked("ready.0")
    kill_launcher_and_keepers(job)
    (folder,) = run_folders()
    here, record = (
        json.loads((path / "run.json").read_text()) for path in (folder, release / "run")
    )
    record.update({key: here[key] for key in ("host", "machine_id", "boot_id", "container")})
    (folder / "run.json").write_text(json.dumps(record))

    def make(fields):
        path = Path(fields[2])
        path.touch()
        os.chown(path, UID, -1)
        return f"{fields[1]} {path.stat().st_dev} {path.stat().st_ino} 0 {path}$"

    journal = (release / "run/journal").read_text()
    (folder / "journal").write_text(re.sub(r"(\+ m \d+ \d+) \d+ \d+ \d+ ([^$]+)\$", make, journal))
    assert "2 segments" in run("clean").out
    assert leftovers() == ["cache"] and not run_folders()
