"""Runs clang-tidy on many files at a time. Usage: tidy.py BUILD_FOLDER FILE...

Nearly all of its time goes into library headers, which a batch reads only once. A batch that fails
is checked again file by file, so names that clash between its files are no error.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

TIDY = ["clang-tidy-14", "--quiet", "--config-file=.clang-tidy"]
LARGEST_BATCH = 16


@dataclass
class Batch:
    flags: list[str]
    room: int
    files: list[Path] = field(default_factory=list)
    private_names: set[str] = field(default_factory=set)


def private_names_of(path: Path) -> set[str]:
    blocks = re.findall(r"^namespace \{$(.*?)^\}  // namespace$", path.read_text(), re.M | re.S)
    return set(re.findall(r"^(?!//)\w[^(={\n]*?(\w+)(?:\(| =| \{| :|\[)", "".join(blocks), re.M))


def make_batches(build: Path, files: list[Path]) -> list[Batch]:
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): shlex.split(entry["command"]) for entry in entries}
    batches: list[Batch] = []
    for path in files:
        flags = commands[path][1 : commands[path].index("-o")]
        names = private_names_of(path)
        # The kernel's headers clash with libc's.
        can_share = path.suffix == ".cc" and "#include <linux/" not in path.read_text()
        for batch in batches if can_share else []:
            has_room = batch.flags == flags and len(batch.files) < batch.room
            if has_room and not batch.private_names & names:
                break
        else:
            batches.append(batch := Batch(flags, LARGEST_BATCH if can_share else 1))
        batch.files.append(path)
        batch.private_names |= names
    return sorted(batches, key=lambda batch: -len(batch.files))


def complaints_about(path: Path | str, flags: list[str]) -> str:
    done = subprocess.run([*TIDY, path, "--", *flags], capture_output=True, text=True)
    return done.stdout + done.stderr if done.returncode != 0 else ""


def check(batch: Batch) -> str:
    if len(batch.files) > 1:
        with tempfile.NamedTemporaryFile("w", suffix=".cc") as whole:
            whole.writelines(f'#include "{path}"  // NOLINT\n' for path in batch.files)
            whole.flush()
            if not complaints_about(whole.name, batch.flags):
                return ""
    return "".join(complaints_about(path, batch.flags) for path in batch.files)


if __name__ == "__main__":
    work = make_batches(Path(sys.argv[1]), [Path(name).resolve() for name in sys.argv[2:]])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sys.exit("".join(pool.map(check, work)) or None)
