"""Each way to install, away from the checkout."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BUILD, EXAMPLES, PYTHON, ROOT, SANITIZED, WORK, Process, leftovers, survivors
from sandbox import mount_tmpfs

pytestmark = pytest.mark.skipif(SANITIZED, reason="packages are made from the ordinary build")
TOOLS = {**os.environ, "PATH": f"{ROOT}/.deps/toolchain/bin:{os.environ['PATH']}"}
COMPILER_CACHE = Path(
    subprocess.check_output(
        ["env", "ccache", "--get-config=cache_dir"], env=TOOLS, text=True
    ).strip()
)
NEEDED_FOLDERS = [COMPILER_CACHE]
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


def by_cmake():
    call("cmake", "--install", BUILD, "--prefix", WORK / "prefix")
    return WORK / "prefix"


def by_cpack(generator, pattern):
    call("cpack", "--config", BUILD / "CPackConfig.cmake", "-G", generator, "-B", WORK / "packages")
    return next(WORK.glob(f"packages/{pattern}"))


def by_deb():
    (WORK / "root/var/lib/dpkg").mkdir(parents=True)
    call(
        "dpkg",
        f"--root={WORK}/root",
        f"--log={WORK}/dpkg.log",
        "--force-depends",
        "--force-not-root",
        "--install",
        by_cpack("DEB", "*.deb"),
    )
    return WORK / "root/usr"


def by_tarball():
    shutil.unpack_archive(by_cpack("TGZ", "*.tar.gz"), WORK / "unpacked", filter="tar")
    return next(WORK.glob("unpacked/*")).rename(WORK / "moved here")


def by_pip(source="."):
    for name in call(
        "git",
        "-c",
        "safe.directory=*",
        "ls-files",
        "--cached",
        "--others",
        "--exclude-standard",
        cwd=ROOT,
    ).splitlines():
        (WORK / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, WORK / "source" / name)
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "test"],
    ):
        call("git", *words, cwd=WORK / "source")
    call(PYTHON, "-m", "venv", "--system-site-packages", "--without-pip", WORK / "venv")
    # These settings only let the compiler's cache serve this build.
    cached = ["-Cbuild-dir=build", "-Ccmake.define.RANKRUN_WERROR=ON"]
    cache = {"CCACHE_BASEDIR": "/tmp", "CCACHE_NOHASHDIR": "1", "CCACHE_DIR": str(COMPILER_CACHE)}
    cache["CXX"] = re.search(
        "^CMAKE_CXX_COMPILER:\\w+=(.+)", (BUILD / "CMakeCache.txt").read_text(), re.M
    )[1]
    call(
        WORK / "venv/bin/python",
        "-m",
        "pip",
        "install",
        "--no-build-isolation",
        "--no-index",
        *cached,
        source,
        cwd=WORK / "source",
        env=cache,
    )
    shutil.rmtree(WORK / "source")
    return WORK / "venv"


def by_pip_from_git():
    return by_pip(f"git+file://{WORK}/source")


@pytest.mark.parametrize("install", [by_cmake, by_deb, by_tarball, by_pip, by_pip_from_git])
def test_an_installation_trains_and_cleans_up(install):
    prefix = install()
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

    assert "--max-rss" in call("man", "--warnings", "-l", prefix / "share/man/man1/rankrun.1")
    call("bash", "-n", prefix / "share/bash-completion/completions/rankrun")
    call("zsh", "-n", prefix / "share/zsh/site-functions/_rankrun")


def test_it_needs_only_the_glibc_that_the_manual_names():
    promised = re.search(r"glibc (2\.\d+) or later", (ROOT / "docs/installing.md").read_text())[1]
    for program in (BUILD / "rankrun", BUILD / "lib/rankrun/librankrun-journal.so"):
        headers = call("objdump", "-p", program)
        assert all(
            re.match(r"lib(c|m|dl|rt|pthread)\.|ld-", name)
            for name in re.findall(r"NEEDED +(\S+)", headers)
        )
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= int(promised[2:])
