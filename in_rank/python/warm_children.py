"""Under `rankrun exec`, starts warm the ranks that a command starts with subprocess.Popen.

Before the command's script runs, a copy of the preloaded image is put aside as its child. That
forks each rank, which falls to the command as an orphan. So Popen has a true child to wait for.
"""

from __future__ import annotations

import array
import ctypes
import marshal
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any, Callable, NamedTuple

VARIABLE = "RANKRUN_WARM_CHILDREN"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 1, 36, 37
_LARGEST_REQUEST = 1 << 20
_libc = ctypes.PyDLL(None)
# Of Popen._execute_child. With any other value, the child needs what only a real start gives it.
_PLAIN: dict[str, tuple[object, ...]] = {
    "executable": (None,),
    "preexec_fn": (None,),
    "close_fds": (True,),
    "pass_fds": ((),),
    "shell": (False,),
    "gid": (None,),
    "gids": (None,),
    "uid": (None,),
    "umask": (-1,),
    "process_group": (-1,),
}


class Request(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    folder: str
    has_own_session: bool
    inheritance: list[str]


def _inheritance() -> list[str]:
    """What a child takes from its parent, and the copy would not know of."""
    kept = "Umask", "SigIgn", "SigBlk", "Cpus_allowed:", "Mems_allowed:", "Uid", "Gid"
    with open("/proc/thread-self/status") as status, open("/proc/self/limits") as limits:
        facts = [line for line in status if line.startswith(kept)]
        return [*facts, limits.read(), str(os.nice(0)), str(os.getpgid(0))]


def _become_child(request: Request, fds: list[int], parent: int) -> None:
    """Returns in the new rank."""
    middle = os.getpid()
    if os.fork() != 0:
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)
    if os.getppid() != parent:
        os._exit(1)
    os.chdir(request.folder)
    if request.has_own_session:
        os.setsid()
    for target in range(3):
        os.dup2(fds[target], target)
    os.write(fds[3], str(os.getpid()).encode())
    for fd in fds:
        os.close(fd)


def _serve(channel: socket.socket, parent: int, fits: Callable[[Request], bool]) -> Request:
    while True:
        message, extras, _, _ = channel.recvmsg(_LARGEST_REQUEST, socket.CMSG_SPACE(16))
        fds = list(array.array("i", extras[0][2]))
        request = Request(*marshal.loads(message))
        if request.inheritance == _inheritance() and fits(request):
            pid = os.fork()
            if pid == 0:
                channel.close()
                _become_child(request, fds, parent)
                return request
            os.waitpid(pid, 0)
        for fd in fds:
            os.close(fd)


def put_copy_aside(clone_call: int, fits: Callable[[Request], bool]) -> str | Request:
    """Returns the value for VARIABLE or, in a new rank, what it is to run."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    parent = os.getpid()
    # With no signal for its end, no wait() of the command's sees it.
    if _libc.syscall(*map(ctypes.c_long, (clone_call, 0, 0, 0, 0, 0))) != 0:
        theirs.close()
        ours.set_inheritable(True)
        return f"{parent} {ours.detach()}"
    try:
        ours.close()
        # As Popen would have, of those that the command has inherited.
        for fd in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                if fd > 2 and os.get_inheritable(fd):
                    os.close(fd)
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        return _serve(theirs, parent, fits)
    except BaseException:
        os._exit(0)


def _ask(channel: socket.socket, given: dict[str, Any]) -> int:
    """Returns the rank's pid, or 0 if it has to start cold."""
    variables = os.environ if given["env"] is None else given["env"]
    request = (
        [os.fsdecode(word) for word in given["args"]],
        {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()},
        os.path.abspath(os.fsdecode(given["cwd"] or ".")),
        bool(given["start_new_session"]),
        _inheritance(),
    )
    streams = given["p2cread"], given["c2pwrite"], given["errwrite"]
    fds = [own if fd == -1 else fd for own, fd in enumerate(streams)]
    was_subreaper = ctypes.c_int()
    _libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(was_subreaper), 0, 0, 0)
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    answers, answer = socket.socketpair()
    try:
        with answer:
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [*fds, answer.fileno()])
            channel.sendmsg([marshal.dumps(request)], [rights])
        answers.settimeout(None)
        return int(answers.recv(32) or 0)
    finally:
        answers.close()
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, was_subreaper.value, 0, 0, 0)


def take_over_popen() -> None:
    pid, fd = map(int, os.environ.pop(VARIABLE).split())
    if pid != os.getpid():
        return
    channel = socket.socket(fileno=fd)
    channel.set_inheritable(False)
    real = subprocess.Popen._execute_child  # type: ignore[attr-defined]
    names = real.__code__.co_varnames[1 : real.__code__.co_argcount]

    def execute_child(popen: Any, *values: Any) -> None:
        given = dict(zip(names, values))
        is_plain = all(given[name] in _PLAIN[name] for name in _PLAIN.keys() & given.keys())
        try:
            is_python = is_plain and os.fspath(given["args"][0]) == sys.executable
            child = _ask(channel, given) if is_python and os.getpid() == pid else 0
        except (OSError, LookupError, TypeError):
            child = 0
        if not child:
            real(popen, *values)
            return
        popen.pid, popen._child_created = child, True
        ends = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
        popen._close_pipe_fds(*(given[end] for end in ends))

    subprocess.Popen._execute_child = execute_child  # type: ignore[attr-defined]
