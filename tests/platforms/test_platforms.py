"""acceptance.py on each platform, from the tarball. scripts/platforms makes what these need."""

import ctypes
import errno
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
from harness import BUILD, ENVIRONMENT, OLD_PYTHON, PYTHON, RANKRUN, ROOT, UID, WORK, Process
from sandbox import enter_root, libc, mount
from slurm import AS_ROOT, slurm, start_slurm

ROOTS = ROOT / ".deps/roots"
ACCEPTANCE = Path(__file__).with_name("acceptance.py")
COMMAND = [PYTHON, ACCEPTANCE, RANKRUN]
BECOME_USER = ["/usr/bin/setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
MS_REMOUNT = 1 << 5


def passes(process):
    assert process.code == 0 and "all passed" in process.out
    return process.out


def enter(root):
    enter_root(root, [ROOT, BUILD, Path("/tmp"), Path("/var/tmp")])


def test_an_ordinary_user():
    assert "doctor kernel ok" in passes(Process(*COMMAND))


def test_hidepid():
    mount("proc", "/proc", "proc", flags=MS_REMOUNT, options="hidepid=2")
    assert "doctor kernel warn /proc has hidepid" in passes(Process(*COMMAND))


def refuse_calls_after_linux_4_18():
    """Calls from 424 on, pidfd_send_signal, came with Linux 5.1 or later."""
    load_number, jump_if_at_least, answer = 0x20, 0x35, 0x06
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_at_least, 0, 1, 424),
        (answer, 0, 0, 0x50000 | errno.ENOSYS),
        (answer, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    pr_set_seccomp, mode_filter = 22, 2
    assert libc.prctl(pr_set_seccomp, mode_filter, program, 0, 0) == 0


def test_the_system_calls_of_linux_4_18():
    refuse_calls_after_linux_4_18()
    pidfd_open = 434
    assert libc.syscall(pidfd_open, 1, 0) == -1 and ctypes.get_errno() == errno.ENOSYS
    passes(Process(*COMMAND))


def test_glibc_2_28():
    """RHEL 8's, from the sysroot that the packages are linked against."""
    root = WORK / "root"
    for folder in ("bin", "etc"):
        (root / folder).mkdir(parents=True)
    shutil.copytree(next(ROOT.glob(".deps/package/*/sysroot/lib64")), root / "lib64", symlinks=True)
    shutil.copy(ROOT / ".deps/guest/bin/busybox", root / "bin/sh")
    (root / "etc/passwd").write_text(f"user:x:{UID}:{UID}::/tmp:/bin/sh\n")
    enter(root)
    assert "on glibc 2.28" in passes(Process(*COMMAND))


def test_glibc_2_31():
    enter(ROOTS / "bullseye")
    assert "on glibc 2.31" in passes(Process(*COMMAND))


@pytest.mark.parametrize(("suite", "platform"), [("installed", "ptrace"), ("trixie", "systrap")])
def test_gvisor(suite, platform):
    if suite != "installed":
        enter(ROOTS / suite)
    flags = ["--root=runsc", "--ignore-cgroups", "--network=none", f"--platform={platform}"]
    # The newer PyTorch's OpenMP aborts on the CPUs of old gVisor, with any launcher or none.
    command = [OLD_PYTHON if suite == "installed" else PYTHON, ACCEPTANCE, RANKRUN]
    # `do` gives root alone a /dev/shm, and starts again at the top of an output file.
    inside = ["/bin/sh", "-c", 'chmod 1777 /dev/shm; exec "$@"', "sh", *BECOME_USER, *command]
    piped = ["/bin/bash", "-o", "pipefail", "-c", '"$@" 2>&1 | cat', "bash"]
    out = passes(Process(*piped, "/usr/bin/runsc", *flags, "do", *inside, **AS_ROOT))
    assert re.search("doctor kernel warn --max-rss misses.*a notice goes", out)


def test_apptainer():
    apptainer = ROOT / ".deps/apptainer/bin"
    command = ["exec", "--userns", "--pid", f"--bind={ROOT},{BUILD}", ROOTS / "bullseye", *COMMAND]
    path = {"PATH": f"{apptainer}:{ENVIRONMENT['PATH']}"}
    assert "on glibc 2.31" in passes(Process(apptainer / "apptainer", *command, env=path))


@pytest.mark.parametrize("suite", ["installed", "trixie", "sid"])
def test_slurm(suite):
    if suite != "installed":
        enter(ROOTS / suite)
    start_slurm()
    passes(slurm("srun", "--mem=4G", *COMMAND))


def test_linux_5_10():
    """The guest has PyTorch 2.1, which imports sooner under emulation."""
    mount("tmpfs", WORK, "tmpfs", options="size=8g")
    os.chdir(WORK)
    subprocess.run(["cp", "-a", ROOTS / "bullseye", "root"], check=True)
    needed = [Path(OLD_PYTHON).parents[1], RANKRUN.parents[1], ACCEPTANCE]
    for path in needed:
        inside = WORK / "root" / path.parent.relative_to("/")
        inside.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cp", "-a", path, inside], check=True)
    Path("root/init").write_text(f"""#!/bin/sh
        export PATH=/usr/bin:/usr/sbin:/bin:/sbin HOME=/tmp
        mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
        ln -s /proc/self/fd /dev/fd
        mkdir /dev/shm; mount -t tmpfs shm /dev/shm; mount -t tmpfs tmp /tmp; ip link set lo up
        {" ".join(BECOME_USER)} {OLD_PYTHON} {ACCEPTANCE} {RANKRUN}
        echo o >/proc/sysrq-trigger; sleep 60
    """)
    Path("root/init").chmod(0o755)
    subprocess.run("/sbin/mke2fs -q -t ext4 -O ^orphan_file -d root disk 4G".split(), check=True)
    machine = "-accel tcg -cpu max -smp 2 -m 2G -nodefaults -display none -nic none -no-reboot"
    disk = "-drive file=disk,format=raw,if=none,id=disk -device nvme,drive=disk,serial=1"
    arguments = "console=ttyS0 quiet panic=-1 no_timer_check root=/dev/nvme0n1 rootwait init=/init"
    kernel = next(ROOTS.glob("bullseye/boot/vmlinuz-*"))
    command = f"qemu-system-x86_64 {machine} {disk} -serial file:guest.stdout".split()
    subprocess.run([*command, "-kernel", kernel, "-append", arguments], check=True)
    assert "all passed on glibc 2.31 and Linux 5.10" in Path("guest.stdout").read_text()
