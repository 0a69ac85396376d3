"""Starts rankrun's agent in a Python of the job. It tells facts, and decides nothing.

rankrun puts this folder first on PYTHONPATH. The agent takes that back, runs the sitecustomize it
was hiding, and never touches stdout or stderr. This file may be compiled at every start, so it is
kept short, and loads the rest from agent/ when that is needed.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(__file__)
_SIGURG = 23
_50_MS = bytes(8) + (50_000).to_bytes(8, sys.byteorder)


def _enlarge_signal_stack(native: "Any") -> None:
    """faulthandler moves all handlers to a stack of 16 KiB. With AMX one signal's frame takes 11,
    and the kernel kills a process whose next frame does not fit."""
    word: Any = type("Word", (native._SimpleCData,), {"_type_": "L"})
    stack, libc = (word * 3)(0, 0, 1 << 20), native.dlopen(None)  # a stack_t
    if not native.call_function(native.dlsym(libc, "posix_memalign"), (stack, 64, stack[2])):
        native.call_function(native.dlsym(libc, "sigaltstack"), (stack, None))


class Agent:
    def __init__(self, setting: str) -> None:
        _, self.slot, self.folder = setting.split(":", 2)
        self.pid, self.fd, self.inode, self.dumps_crashes = os.getpid(), -1, 0, False
        self.parts: dict[str, Any] = {}

    def connect(self) -> None:
        import _ctypes  # ctypes itself takes several times as long to import
        import _signal  # type: ignore[import-not-found]
        import _socket
        import faulthandler
        import fcntl

        link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
        folder = os.open(self.folder, os.O_PATH)
        try:
            link.connect(f"/proc/self/fd/{folder}/agents")
            # faulthandler writes in small pieces, and would drop those that find no room.
            link.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, _50_MS)
            link.setblocking(True)
            # Out of the way of programs that close low descriptors and count on their numbers.
            spare = min(200, os.sysconf("SC_OPEN_MAX") // 2)
            self.fd = fcntl.fcntl(link.fileno(), fcntl.F_DUPFD_CLOEXEC, spare)
        finally:
            os.close(folder)
            link.close()
        self.inode, pid = os.fstat(self.fd).st_ino, os.getpid()
        self.send("hello", slot=self.slot, pid=pid, parent=os.getppid(), fd=self.fd,
                  inode=self.inode, forked=int(pid != self.pid))  # fmt: skip
        self.dumps_crashes = not faulthandler.is_enabled()
        if self.dumps_crashes:
            faulthandler.enable(self.fd, all_threads=False)
        if pid == self.pid:  # a forked child inherits it
            _enlarge_signal_stack(_ctypes)
        if not _signal.getsignal(_SIGURG):
            _signal.signal(_SIGURG, self.on_signal)
        # Of the main thread alone, since other threads' frames could change while they are read.
        is_ours = _signal.getsignal(_SIGURG) == self.on_signal
        faulthandler.register(_SIGURG, self.fd, all_threads=False, chain=is_ours)

    def on_signal(self, *_: object) -> None:
        self.call("questions", "answer_waiting")

    def send(self, kind: str, **facts: object) -> None:
        """supervisor/agents/agent_messages.h has the format."""
        try:
            import _socket

            if self.fd < 0:
                self.connect()
            if os.fstat(self.fd).st_ino == self.inode:
                facts.update((name, os.environ.get(name, "")) for name in ("RANK", "LOCAL_RANK"))
                words = [f"{key}={facts[key]}".translate({1: 32, 2: 32, 3: 32}) for key in facts]
                text = "\3".join([kind, *words]).encode(errors="replace")
                link = _socket.socket(fileno=self.fd)
                try:
                    link.send(b"\1%s\2" % text, _socket.MSG_NOSIGNAL | _socket.MSG_DONTWAIT)
                finally:
                    link.detach()
        except Exception:
            pass

    def part(self, name: str) -> "Any":
        if name not in self.parts:
            module, path = type(sys)(f"rankrun.{name}"), f"{_HERE}/agent/{name}.py"
            with open(path, "rb") as file:
                exec(compile(file.read(), path, "exec"), module.__dict__)
            self.parts[name] = module
        return self.parts[name]

    def call(self, part: str, function: str, *arguments: object) -> "Any":
        try:
            return getattr(self.part(part), function)(self, *arguments)
        except Exception:
            return None

    def find_spec(self, name: str, path: object, target: object = None) -> "Any":
        if "imports" in self.parts:
            self.call("imports", "note", name)
        return self.call("torch_hooks", "find_spec", name, path) if name[:5] == "torch" else None

    def after_fork(self) -> None:
        """The child connects only once it has something to say."""
        import faulthandler

        unregister: Any = faulthandler.unregister  # it returns whether ours was registered
        try:
            if self.fd >= 0 and unregister(_SIGURG) and self.dumps_crashes:
                faulthandler.disable()
            if os.fstat(self.fd).st_ino == self.inode:
                os.close(self.fd)
        except OSError:
            pass
        self.fd = -1

    def install(self) -> None:
        import atexit

        next_hook, real_exit = sys.excepthook, sys.exit

        def excepthook(*exception: "Any") -> None:
            self.call("failures", "on_excepthook", exception[1])
            next_hook(*exception)

        def exit(status: "Any" = None) -> "Any":
            if status:
                self.call("failures", "on_exit_call", status)
            real_exit(status)

        def at_exit() -> None:
            if hasattr(sys, "last_value"):
                self.call("failures", "on_exit")
            if "imports" in self.parts:
                self.call("imports", "tell")
            if "questions" in self.parts:
                self.call("questions", "stop")
            self.send("bye")

        self.connect()
        exit.__module__, exit.__qualname__, exit.__doc__ = "sys", "exit", real_exit.__doc__
        sys.excepthook, sys.exit = excepthook, exit
        atexit.register(at_exit)
        os.register_at_fork(after_in_child=self.after_fork)
        if os.environ.pop("RANKRUN_NOTE_IMPORTS", ""):
            self.part("imports")
        sys.meta_path.insert(0, self)
        if "torch" in sys.modules:
            self.call("torch_hooks", "hook_imported")


def start(hides_another: bool) -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    if "RANKRUN_JOURNAL" in os.environ:  # its library puts the folder back for each new program
        rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(":") if entry != _HERE]
        if any(rest):
            os.environ["PYTHONPATH"] = ":".join(rest)
    setting = os.environ.get("RANKRUN_AGENT", "")
    this = sys.modules.pop(__name__, None)
    try:
        if hides_another:
            __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        if this:
            sys.modules.setdefault(__name__, this)
        try:
            if setting.startswith(_HERE + ":"):
                Agent(setting).install()
        except Exception:
            pass


if __name__ == "sitecustomize":  # warm_start.py loads it later, under another name
    start(hides_another=True)
