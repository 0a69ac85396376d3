"""The three files that scripts/package leaves."""

import re
import shutil

import pytest
from harness import BUILD, PYTHON, ROOT, WORK
from installation import call, check_installation


def package(pattern):
    (path,) = BUILD.glob(f"packages/{pattern}")
    return path


def by_wheel():
    call(PYTHON, "-m", "venv", "--system-site-packages", "--without-pip", WORK / "venv")
    wheel = package("*-py3-none-manylinux_2_28_*.whl")
    call(WORK / "venv/bin/python", "-m", "pip", "install", "--no-index", wheel, env={"PATH": ""})
    return WORK / "venv"


def by_deb():
    assert call("dpkg-deb", "--field", package("*.deb"), "Depends") == "libc6 (>= 2.28)\n"
    (WORK / "root/var/lib/dpkg").mkdir(parents=True)
    places = [f"--root={WORK}/root", f"--log={WORK}/dpkg.log"]
    call("dpkg", *places, "--force-depends", "--force-not-root", "--install", package("*.deb"))
    return WORK / "root/usr"


def by_tarball():
    shutil.unpack_archive(package("*.tar.gz"), WORK / "unpacked", filter="tar")
    return next(WORK.glob("unpacked/*")).rename(WORK / "moved here")


@pytest.mark.parametrize("install", [by_wheel, by_deb, by_tarball])
def test_a_package_needs_only_glibc_2_28_and_works(install):
    prefix = install()
    for name in ("bin/rankrun", "lib/rankrun/librankrun-journal.so", "lib/rankrun/gpucheck"):
        headers = call("objdump", "-p", prefix / name)
        for library in re.findall(r"NEEDED +(\S+)", headers):
            assert re.match(r"lib(c|m|dl|rt|pthread)\.|ld-", library)
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28
        assert bytes(ROOT) not in (prefix / name).read_bytes()
    # It is loaded beside PyTorch, and takes that one's libstdc++, which may be GCC 8's.
    headers = call("objdump", "-p", prefix / "lib/rankrun/python/agent/flight_recorder.so")
    assert max(map(int, re.findall(r"GLIBCXX_3\.4\.(\d+)", headers))) <= 25
    assert max(map(int, re.findall(r"CXXABI_1\.3\.(\d+)", headers))) <= 11
    check_installation(prefix)
