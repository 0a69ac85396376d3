"""Each way to install from source, away from the checkout."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BUILD, PYTHON, ROOT, SANITIZED, WORK
from installation import TOOLS, call, check_installation

pytestmark = pytest.mark.skipif(SANITIZED, reason="packages are made from the ordinary build")
COMPILER_CACHE = Path(
    subprocess.check_output(
        ["env", "ccache", "--get-config=cache_dir"], env=TOOLS, text=True
    ).strip()
)
NEEDED_FOLDERS = [COMPILER_CACHE]


def by_cmake():
    call("cmake", "--install", BUILD, "--prefix", WORK / "prefix")
    return WORK / "prefix"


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


@pytest.mark.parametrize("install", [by_cmake, by_pip, by_pip_from_git])
def test_an_installation_trains_and_cleans_up(install):
    check_installation(install())


def test_a_build_without_its_libraries_stops_with_the_command_that_gets_them():
    hidden = ["-DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON", "-DCMAKE_DISABLE_FIND_PACKAGE_Boost=ON"]
    words = ["cmake", "-S", ROOT, "-B", WORK / "build", *hidden]
    done = subprocess.run(words, env=TOOLS, capture_output=True, text=True)
    assert done.returncode != 0 and "needs Boost 1.81, CLI11" in done.stderr
    assert len(re.findall(r"(apt|conda) install .*cli11.*boost|conda install", done.stderr)) == 1
