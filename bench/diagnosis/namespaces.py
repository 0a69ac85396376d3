"""Runs a command in private namespaces, so that it reaches only loopback and leaves nothing."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def isolated(command: list[str], small_folder: str) -> list[str]:
    """Killing the process that this command line starts ends all the others."""
    spaces = ["--pid", "--mount-proc", "--ipc", "--net", "--uts", "--kill-child"]
    as_root = ["--map-root-user"] if os.getuid() else []
    return ["unshare", *spaces, *as_root, sys.executable, __file__, small_folder, *command]


def _mount_tmpfs(folder: str, size: str) -> None:
    subprocess.run(
        ["mount", "-n", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True
    )


def _run_as_init(small_folder: str, *command: str) -> int:
    socket.sethostname("localhost")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    _mount_tmpfs("/dev/shm", "1g")
    if small_folder:
        _mount_tmpfs(small_folder, "64k")
    job = subprocess.Popen(command)
    while True:
        pid, status = os.wait()  # orphans too
        if pid == job.pid:
            code = job.returncode = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(_run_as_init(*sys.argv[1:]))
