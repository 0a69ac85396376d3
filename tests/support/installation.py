"""What every installation must be able to do."""

import os
import shutil
import subprocess

from harness import BUILD, EXAMPLES, PYTHON, ROOT, WORK, Process, leftovers, survivors
from sandbox import mount_tmpfs

TOOLS = {**os.environ, "PATH": f"{ROOT}/.deps/toolchain/bin:{os.environ['PATH']}"}
LEAVES_A_MESS = """
import _posixshmem, os, subprocess
_posixshmem.shm_open("/leak", os.O_CREAT | os.O_RDWR)
subprocess.Popen(["/bin/sleep", "999"], start_new_session=True)
raise ValueError("it failed")
"""


def call(*words, env=None, **options):
    done = subprocess.run(
        [str(word) for word in words],
        env={**TOOLS, **(env or {})},
        capture_output=True,
        text=True,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_installation(prefix):
    example = shutil.copy(EXAMPLES / "ddp_train.py", WORK)
    mount_tmpfs(BUILD)
    rankrun = prefix / "bin/rankrun"
    variables = {"PYTHON_EXEC": None if (prefix / "bin/python").exists() else PYTHON}
    job = Process(
        rankrun,
        "--nproc=2",
        "--preload=torch",
        example,
        "--checkpoint=model.pt",
        "--epochs=1",
        env=variables,
    )
    assert job.code == 0 and "final weights" in job.out and "rankrun:" not in job.err
    (WORK / "mess.py").write_text(LEAVES_A_MESS)
    job = Process(rankrun, "mess.py", env=variables)
    assert (
        job.code == 1 and "cleaned  1 process" in job.err and "  ValueError: it failed" in job.err
    )
    assert not leftovers() and not survivors()

    job = Process(rankrun, "--preflight", "mess.py", env=variables)
    assert (
        job.code == 125
        and "there is no NVIDIA driver" in job.err
        or os.path.exists("/dev/nvidiactl")
    )

    assert "--max-rss" in call("man", "--warnings", "-l", prefix / "share/man/man1/rankrun.1")
    call("bash", "-n", prefix / "share/bash-completion/completions/rankrun")
    call("zsh", "-n", prefix / "share/zsh/site-functions/_rankrun")
