"""Runs a function as PID 1 of new PID, mount, IPC and network namespaces.

Whatever a test starts can then be seen, and ends with it. /tmp and /dev/shm are empty and its own.
"""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import traceback
from pathlib import Path

import pytest

libc = ctypes.CDLL(None, use_errno=True)
WORK = Path("/tmp/work")
MS_BIND, MS_REC, MS_PRIVATE = 1 << 12, 1 << 14, 1 << 18
CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWUSER = 1 << 17, 1 << 27, 1 << 28
CLONE_NEWPID, CLONE_NEWNET = 1 << 29, 1 << 30
PR_SET_PDEATHSIG, MNT_DETACH = 1, 2
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def mount(source, target, kind=None, flags=0, options=None):
    arguments = [None if text is None else os.fsencode(text) for text in (source, target, kind)]
    if libc.mount(*arguments, ctypes.c_ulong(flags), options and options.encode()) != 0:
        raise OSError(ctypes.get_errno(), f"cannot mount {target}")


def mount_tmpfs(target, size="50%"):
    os.makedirs(target, exist_ok=True)
    mount("tmpfs", target, "tmpfs", options=f"mode=1777,size={size}")


def _unshare():
    flags = CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWNET
    uid, gid = os.getuid(), os.getgid()
    if libc.unshare(flags if uid == 0 else flags | CLONE_NEWUSER) != 0:
        raise OSError(ctypes.get_errno(), "cannot unshare")
    if uid != 0:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")


def enter_root(root, needed_folders):
    """Makes another system's tree the root, with these folders of ours in their places."""
    mount(root, root, flags=MS_BIND)
    for folder in (Path("/dev"), Path("/sys"), Path("/proc"), *needed_folders):
        inside = root / folder.relative_to("/")
        inside.mkdir(parents=True, exist_ok=True)
        mount(folder, inside, flags=MS_BIND | MS_REC)
    here = os.getcwd()
    os.chdir(root)
    if libc.pivot_root(b".", b".") != 0 or libc.umount2(b".", MNT_DETACH) != 0:
        raise OSError(ctypes.get_errno(), f"cannot enter {root}")
    os.chdir(here)


def _furnish(needed_folders):
    mount(None, "/", flags=MS_REC | MS_PRIVATE)
    if root := os.environ.get("RANKRUN_TEST_ROOT"):
        enter_root(Path(root), needed_folders)
    mount("proc", "/proc", "proc")
    held = {folder: os.open(folder, os.O_PATH) for folder in needed_folders}
    for private in ("/tmp", "/var/tmp", "/dev/shm"):
        mount_tmpfs(private)
    # The checkout may be under /tmp, or under a home that the jobs' user cannot enter.
    for folder, fd in held.items():
        closed = [up for up in folder.parents if up.exists() and not up.stat().st_mode & 0o001]
        if closed and os.getuid() == 0:
            mount_tmpfs(closed[-1])
        if not folder.exists():
            folder.mkdir(parents=True)
            mount(f"/proc/self/fd/{fd}", folder, flags=MS_BIND | MS_REC)
        os.close(fd)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    WORK.mkdir()
    WORK.chmod(0o777)
    os.chdir(WORK)


def _run_as_init(function, needed_folders):
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hung"))
    signal.alarm(900)
    # nohup and a shell's background jobs ignore some signals, and the jobs would inherit that.
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python's own two
        if signal.getsignal(number) in (signal.SIG_IGN, signal.default_int_handler):
            signal.signal(number, signal.SIG_DFL)
    try:
        _furnish(needed_folders)
        function()
    except pytest.skip.Exception as skipped:
        return f"skip {skipped.msg}"
    except BaseException:
        logs = (f"--- {log.name}\n{_tail(log)}" for log in _first_and_last_logs())
        return "fail " + "\n".join([traceback.format_exc(), *logs])
    return "pass "


def _first_and_last_logs():
    """A test that polls with a command leaves thousands."""
    logs = [log for log in WORK.glob("*.std*") if log.stat().st_size]
    logs.sort(key=lambda log: (len(log.name), log.name))
    return logs[:12] + logs[12:][-4:]


def _tail(path):
    return path.read_bytes()[-3000:].decode(errors="replace")


def run_in_sandbox(function, needed_folders):
    with open(libc.memfd_create(b"verdict", 1), "w+") as verdict:
        if (child := os.fork()) == 0:
            try:
                libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
                _unshare()
                if init := os.fork():
                    os.waitpid(init, 0)
                else:
                    verdict.write(_run_as_init(function, needed_folders))
            except OSError as error:
                verdict.write(f"fail the tests need root or user namespaces: {error}")
            finally:
                verdict.flush()
                os._exit(0)
        os.waitpid(child, 0)
        verdict.seek(0)
        outcome, _, text = verdict.read().partition(" ")
    if outcome == "skip":
        pytest.skip(text)
    if outcome != "pass":
        pytest.fail(text or "the sandbox died", pytrace=False)
