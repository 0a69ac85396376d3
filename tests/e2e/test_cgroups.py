"""Cgroups and the OOM killer, in a qemu guest, since no test may touch the host's."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BUILD, JOBS, RANKRUN, ROOT

GUEST = ROOT / ".deps/guest"
TREES = int(os.environ.get("RANKRUN_MEMORY_TREES", 12))


def boot(cgroups, what):
    """Runs jobs/guest_init, and returns each scenario's output."""
    if os.environ.get("RANKRUN_TEST_SANITIZER") == "thread":
        pytest.skip("TSan's runtime needs instructions that the guest's CPU lacks")
    kernel = next(GUEST.glob("boot/vmlinuz-*"), None)
    if not (kernel and shutil.which("qemu-system-x86_64")):
        assert not os.environ.get("CI"), "the guest is not installed"
        pytest.skip("the guest needs qemu and Debian's kernel package; see scripts/common.sh")
    for folder in ("bin", "proc", "sys", "dev", "tmp", "etc"):
        os.makedirs(f"root/{folder}")
    for program in (
        GUEST / "bin/busybox",
        RANKRUN,
        BUILD / "tests/hog",
        BUILD / "tests/memory_tree",
    ):
        shutil.copy(program, "root/bin")
    shutil.copy(JOBS / "guest_init", "root/init")
    shutil.copytree(BUILD / "lib", "root/lib")
    needed = subprocess.check_output(["ldd", RANKRUN, *BUILD.glob("lib/*/*.so")], text=True)
    subprocess.run(
        ["cp", "-L", "--parents", *set(re.findall(r"\s(/\S+) \(", needed)), "root"], check=True
    )
    subprocess.run("cd root; find . | cpio -o -H newc --quiet >../initrd", shell=True, check=True)
    machine = "-accel tcg -m 448 -nodefaults -display none -nic none -no-reboot -initrd initrd"
    # On a busy host the kernel's check of its timer fails, and it panics.
    arguments = f"console=ttyS0 quiet loglevel=1 panic=-1 no_timer_check cgroups={cgroups}"
    arguments += f" {what}"
    command = ["qemu-system-x86_64", *machine.split(), "-serial", "file:guest.stdout"]
    subprocess.run([*command, "-kernel", kernel, "-append", arguments], check=True)
    parts = Path("guest.stdout").read_text(errors="replace").split("=== ")[1:]
    return dict(part.split("\n", 1) for part in parts)


LIMITS = {
    "guard": (137, "node_memory", "the cgroup /guard has", "of 200 MiB"),
    "oom": (137, "oom", "OOM killer", "peak ", "100 MiB for the cgroup /oom"),
    "helper_oom": (137, "oom", "lost a helper"),
    "plain_kill": (137, "signal"),
    "percent": (137, "rss_budget", "of 50.0 MiB"),
}
ONLY_V2 = {
    "delegated": (0, None, "0::/delegated/rankrun-", "/rank-0", "/rank-1", "capped"),
    "not_delegated": (0, None, "0::/not_delegated\n"),
    "breach": (137, "rss_budget", "of 64.0 MiB"),
    "backstop": (137, "rss_budget", "killed by its cgroup"),
    "killed": (137, "interrupted"),
    "machine": (137, "node_memory", "the machine has"),
}


def expect(output, status, kind, *texts):
    for text in (f"status {status}\n", "left []", f'"{kind}"' if kind else "", *texts):
        assert text in output, output


@pytest.mark.parametrize("case", LIMITS)
def test_cgroup_v1(case):
    expect(boot("v1", f"case={case}")[case], *LIMITS[case])


@pytest.mark.parametrize("case", LIMITS | ONLY_V2)
def test_cgroup_v2(case):
    expect(boot("v2", f"case={case}")[case], *(LIMITS | ONLY_V2)[case])


@pytest.mark.parametrize("first_seed", range(0, TREES, 50))
def test_budgets_agree_with_the_cgroups_counters_on_random_trees(first_seed):
    """Each tree must live at 2 MiB under its budget, and die by 8 MiB over it."""
    seeds = range(first_seed, min(first_seed + 50, TREES))
    seen = boot("v2", f"seeds={seeds[0]},{seeds[-1]}")
    wanted = ("survived", "went over its memory budget", "status 137")
    wrong = {seed: out for seed, out in seen.items() if not all(text in out for text in wanted)}
    print(f"{len(seen) - len(wrong)} of {len(seeds)} trees agree", flush=True)
    assert not wrong and len(seen) == len(seeds)
