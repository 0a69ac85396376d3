"""Imports modules once, and forks ranks from that image. Its arguments are those of a rank.

For each rank it makes two processes. One becomes the rank's keeper, a child of the launcher like
any other. The other is that keeper's child, and waits at a gate for its command, variables and
streams. So a warm rank is contained exactly as a cold one is.
"""

import array
import contextlib
import ctypes
import fcntl
import gc
import importlib
import importlib.machinery
import io
import os
import runpy
import signal
import socket
import sys
import types
import warnings
from typing import Any, Iterator, NoReturn

_HERE = os.path.dirname(os.path.abspath(__file__))
_CLONE_PARENT = 0x8000
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.PyDLL(None)


def _receive(channel: socket.socket) -> "list[int]":
    """Returns the descriptors of one message; none if the other end has closed."""
    fds = array.array("i")
    _, extras, _, _ = channel.recvmsg(64, socket.CMSG_SPACE(8 * fds.itemsize))
    for _, _, data in extras:
        fds.frombytes(data)
    return list(fds)


def _open_files() -> "dict[str, str]":
    return {fd: os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}


def _is_cuda_lost() -> bool:
    """In a child. Merely counting the GPUs before a fork is enough for that."""
    is_lost = getattr(sys.modules.get("torch._C"), "_cuda_isInBadFork", None)
    return bool(is_lost and is_lost())


def _holdings() -> "dict[str, str]":
    """All that a fork could not take along, each with how it came about."""
    # Pools that can be forked, such as OpenBLAS's, end their threads when it happens.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of threads, which is the question
        pid = os.fork()
        if pid == 0:
            os._exit(_is_cuda_lost())
    held = {"cuda": "initialised CUDA"} if os.waitpid(pid, 0)[1] else {}
    threads = sys.modules["threading"].enumerate() if "threading" in sys.modules else []
    names = {str(thread.native_id): thread.name for thread in threads}
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            held[thread] = f"started a thread ({names.get(thread) or name.read().strip()})"
    for fd, path in _open_files().items():
        if path.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dxg")):
            held[f"fd {fd}"] = "initialised CUDA"
        elif path not in _OWN_FILES and os.path.isfile(path):
            if not fcntl.fcntl(int(fd), fcntl.F_GETFL) & os.O_APPEND:
                held[f"fd {fd}"] = f"left {path} open, whose position all ranks would share"
    with contextlib.suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
        held["child"] = "started a process"
    return held


def _why_not_forkable() -> str:
    return next(iter(_holdings().values()), "")


def _stamp(file: str) -> object:
    with contextlib.suppress(OSError):
        facts = os.stat(file)
        return facts.st_mtime_ns, facts.st_size
    return None


def _note_stamps(script: "str | None" = None) -> None:
    """Of each package, and of each file of one that can be edited."""
    for name, module in list(sys.modules.items()):
        is_module = issubclass(type(module), types.ModuleType)
        file = is_module and object.__getattribute__(module, "__dict__").get("__file__")
        if type(file) is str and ("." not in name or "-packages/" not in file):
            _STAMPS.setdefault(file, _stamp(file))
    if script:
        _STAMPS[script] = _stamp(script)


def _changed_file() -> str:
    """An upgrade, or an edit of the script, outdates the image."""
    return next((file for file, stamp in _STAMPS.items() if _stamp(file) != stamp), "")


def _import_all(names: "list[str]") -> str:
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:
            is_missing = isinstance(error, ImportError) and f"{name}.".startswith(f"{error.name}.")
            verdict = "missing" if is_missing else "cold"
            return f"{verdict} importing {name} failed ({type(error).__name__}: {error})"
        reason = _why_not_forkable()
        if reason:
            return f"cold importing {name} {reason}"
    if names:
        _note_stamps()
    gc.freeze()  # or each rank's first full collection would copy most of the image
    return "ready"


@contextlib.contextmanager
def _silenced() -> "Iterator[None]":
    kept = {stream: os.dup(stream) for stream in (1, 2)}
    with open(os.devnull, "w") as nowhere:
        for stream in kept:
            os.dup2(nowhere.fileno(), stream)
    try:
        yield
    finally:
        for stream, copy in kept.items():
            os.dup2(copy, stream)
            os.close(copy)


def _has_learnt() -> bool:
    return hasattr(_AUTO_PRELOAD, "learn")


def _learn(fd: int) -> str:
    if _has_learnt():
        return "outdated" if _changed_file() else "unchanged"
    _OWN_FILES.update(_open_files().values())
    _execute(f"{_HERE}/auto_preload.py", _AUTO_PRELOAD)
    _execute(f"{_HERE}/python/warm_children.py", _WARM_CHILDREN)
    with _silenced():  # the first attempt has printed it, if its script let it
        has_imported, note = _AUTO_PRELOAD.learn(fd, _why_not_forkable, _ENVIRONMENT_AT_START)
    _note_stamps(_AUTO_PRELOAD.script)
    reason = _why_not_forkable()
    gc.freeze()
    if reason:
        return f"cold importing the job's modules {reason}"
    return f"{'ready' if has_imported else 'unchanged'} {note}"


def _why_cold(environment: "dict[str, str]") -> str:
    file = _changed_file()
    if file:
        return f"{file!r} has changed"
    variable = _has_learnt() and _AUTO_PRELOAD.changed_variable(environment)
    return f"the imports depend on {variable}, which has changed" if variable else ""


def _is_learnt_program(arguments: "list[str]", folder: str = ".") -> bool:
    """What was learnt of one program's imports does not hold for another's."""
    return not _has_learnt() or bool(_AUTO_PRELOAD.is_program(arguments, folder))


def _fits_image(request: Any) -> bool:
    """Whether a Python that the command starts would begin as this one did."""
    own, given = _ENVIRONMENT_AT_START, request.environment
    of_start = [name for name in {*own, *given} if name.startswith(("PYTHON", "LD_"))]
    return (
        all(own.get(name) == given.get(name) for name in of_start)
        and _is_learnt_program(_arguments_in(request.command), request.folder)
        and not _why_cold(given)
    )


def _arguments_in(command: "list[str]") -> "list[str]":
    return command[2:] if command[1:2] == ["-u"] else command[1:]


def _fork_rank(clone_call: int, keeper_fds: "list[int]") -> "int | socket.socket":
    """Returns the keeper's pid or, in the new rank, its gate."""
    keeper: int = _libc.syscall(
        *map(ctypes.c_long, (clone_call, _CLONE_PARENT | signal.SIGCHLD, 0, 0, 0, 0))
    )
    if keeper != 0:
        return keeper
    try:
        os.setsid()
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        gate, other_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        rank = os.fork()
        if rank == 0:
            other_end.close()
            return gate
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        channel, program = keeper_fds
        for fd in (channel, other_end.fileno()):
            os.set_inheritable(fd, True)
        os.set_inheritable(program, False)
        os.execve(program, ["rr-keeper", str(channel), str(rank), str(other_end.fileno())], {})
    except BaseException:
        os._exit(1)


def _serve(channel: socket.socket, clone_call: int) -> socket.socket:
    """Returns only in a new rank."""
    while True:
        fds = _receive(channel)
        if not fds:
            os._exit(0)
        made = _learn(fds[0]) if len(fds) == 1 else _fork_rank(clone_call, fds)
        for fd in fds:
            os.close(fd)
        if isinstance(made, socket.socket):
            return made
        channel.send(str(made).encode(errors="replace")[:2000])


def _pass_gate(gate: socket.socket) -> "tuple[str, list[str], dict[str, str]]":
    """Takes on the rank's streams, and returns its program, command and variables."""
    os.setsid()
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    with gate:
        fds = _receive(gate)
    if len(fds) != 3:
        os._exit(1)
    for target in (1, 2):
        os.dup2(fds[target], target)
        os.close(fds[target])
    with open(fds[0], "rb") as file:
        words = [os.fsdecode(word) for word in file.read().split(b"\0")]
    lists = []
    for _ in ("program", "argv", "environment"):
        count = int(words[0])
        lists.append(words[1 : count + 1])
        del words[: count + 1]
    return lists[0][0], lists[1], dict(entry.partition("=")[::2] for entry in lists[2])


def _take_command(gate: socket.socket, clone_call: int, python_words: int) -> "list[str]":
    """Takes on the rank's variables, and returns its Python's arguments, unless it starts cold."""
    program, command, environment = _pass_gate(gate)
    arguments = command[python_words:] if python_words else [program, *command[1:]]
    is_command = environment.get("RANKRUN_NOTE_IMPORTS") == "any"
    is_warm = not is_command or _is_learnt_program(arguments)
    why_cold = _why_cold(environment) if is_warm else ""
    if why_cold and (is_command or environment.get("LOCAL_RANK", "0") == "0"):
        print(f"rankrun: --preload: {why_cold}, so ranks start cold", file=sys.stderr)
    if not why_cold and _has_learnt() and is_command:
        made = _WARM_CHILDREN.put_copy_aside(clone_call, _fits_image)
        if isinstance(made, str):
            environment[_WARM_CHILDREN.VARIABLE] = made
        else:
            command, environment, is_warm = made.command, made.environment, True
            arguments = _arguments_in(command)
            for name in _ENVIRONMENT_AT_START.keys() - environment.keys():
                os.environ.pop(name, None)
    if why_cold or not is_warm:
        os.execve(program, command, environment)
    for name, value in environment.items():
        if name and _ENVIRONMENT_AT_START.get(name) != value:
            os.environ[name] = value
    if hasattr(sys, "orig_argv"):  # by which a script executes itself again
        sys.orig_argv = (
            command
            if python_words or command[1:] != arguments[1:]
            else [sys.executable, *arguments]
        )
    if command[1:2] == ["-u"] and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=not sys.stdout.write_through)
    return arguments


def _become_own_process() -> None:
    """Redoes what a fresh Python would have done differently from its siblings."""
    reread_journal_setting = getattr(_libc, "rankrun_reread_setting", None)
    if reread_journal_setting is not None:
        reread_journal_setting()
    # The random module reseeds itself after a fork.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "RANKRUN_AGENT" in os.environ:
        starter = types.ModuleType("rankrun_sitecustomize")
        starter.__file__ = os.environ["RANKRUN_AGENT"].split(":")[0] + "/sitecustomize.py"
        _execute(starter.__file__, starter)
        starter.start(hides_another=False)


def _execute(path: str, module: types.ModuleType) -> None:
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, module.__dict__)


def _run_as_main(arguments: "list[str]") -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=sys.modules["builtins"], __annotations__={})
    sys.path[0] = _search_folder(arguments)
    if arguments[0] == "-m":
        sys.argv = ["-m", *arguments[2:]]
        runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], main.__dict__)
    else:
        sys.argv = arguments
        path = os.path.abspath(arguments[0])
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __cached__=None)
        _execute(path, main)


def _search_folder(arguments: "list[str]") -> str:
    if arguments[0] in ("-m", "-c"):
        return os.getcwd() if arguments[0] == "-m" else ""
    return os.path.dirname(os.path.realpath(arguments[0]))


def _end_with(error: BaseException) -> NoReturn:
    """As Python does, but without this file's frames."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    sys.last_value = error = error.with_traceback(trace)
    sys.excepthook(type(error), error, trace)
    sys.excepthook = lambda *_: None
    raise error


def _main() -> None:
    fd, clone_call, python_words, names = os.environ.pop("RANKRUN_PRELOADER").split(" ")
    del _ENVIRONMENT_AT_START["RANKRUN_PRELOADER"]
    if sys.path[0] == _HERE:
        del sys.path[0]
    sys.argv = sys.argv[1:]
    sys.path.insert(0, _search_folder(sys.argv))
    with socket.socket(fileno=int(fd)) as channel:
        channel.set_inheritable(False)
        channel.send(
            _import_all([name for name in names.split(",") if name != "auto"]).encode(
                errors="replace"
            )[:2000]
        )
        gate = _serve(channel, int(clone_call))
    arguments = _take_command(gate, int(clone_call), int(python_words))
    _become_own_process()
    try:
        _run_as_main(arguments)
    except SystemExit:
        raise
    except BaseException as error:
        failure = error
    else:
        return
    _end_with(failure)


# What a module has changed since stays changed, as it would in a cold rank.
_ENVIRONMENT_AT_START = dict(os.environ)
_OWN_FILES = set(_open_files().values())
_STAMPS: "dict[str, object]" = {}
_WARM_CHILDREN = types.ModuleType("warm_children")
_AUTO_PRELOAD = types.ModuleType("auto_preload")
_THIS_MODULE = sys.modules[__name__]  # which the script is about to replace there
_main()
