"""Starts rankrun's agent in a Python of the job, apart from the job's modules.

rankrun puts this folder first on PYTHONPATH. This takes that back, and runs the sitecustomize it
was hiding. The agent's modules import each other through _import, so they are not in sys.modules,
cannot be shadowed, and take none of the locks of importing.
"""

import builtins
import errno
import os
import sys
import time
from _frozen_importlib_external import SourceFileLoader

_HERE = os.path.dirname(__file__)
_Namespace: type = type(sys.implementation)
# Copies from the start, since the job's tests may replace open(), os.getpid() and the like.
_BUILTINS = globals()["__builtins__"] = dict(vars(builtins))
_COPIES = {one.__name__: _Namespace(**vars(one)) for one in (errno, os, time)}
_COPIES["__future__"] = _Namespace(annotations=None)  # only the compiler needs it
_real_import = __import__
_agent = type(sys)("rankrun")


def _import(
    name: str, _: object = None, __: object = None, names: "tuple[str, ...]" = (), level: int = 0
) -> object:
    if level == 0:
        return _COPIES.get(name) or _real_import(name, None, None, names)
    for part in [name] if name else names:
        if part not in vars(_agent):
            module = type(sys)(f"rankrun.{part}")
            vars(module)["__builtins__"] = _BUILTINS
            with open(f"{_HERE}/agent/{part}.py", "rb") as file:
                exec(compile(file.read(), f"<rankrun {part}>", "exec"), vars(module))
            setattr(_agent, part, module)
    return getattr(_agent, name) if name else _agent


def _start_children_warm() -> None:
    module = type(sys)("warm_children")
    SourceFileLoader("warm_children", f"{_HERE}/warm_children.py").exec_module(module)
    module.take_over_popen()


def start(hides_another: bool) -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    sys.path_importer_cache.pop(_HERE, None)
    if "RANKRUN_JOURNAL" in os.environ:  # its library puts the folder back for each new program
        rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(":") if entry != _HERE]
        if rest:
            os.environ["PYTHONPATH"] = ":".join(rest)
    setting = os.environ.get("RANKRUN_AGENT", "")
    this = sys.modules.pop(__name__, None)
    try:
        if hides_another:
            _real_import(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        if this:
            sys.modules.setdefault(__name__, this)
        if setting.startswith(_HERE + ":"):
            path = f"{_HERE}/agent/__init__.py"
            _BUILTINS["__import__"] = _import
            vars(_agent).update(__file__=path, __builtins__=_BUILTINS)
            SourceFileLoader("rankrun", path).exec_module(_agent)  # which caches its bytecode
            _agent.run(_agent.install, *setting.split(":", 2)[1:])
            if "RANKRUN_WARM_CHILDREN" in os.environ:
                _agent.run(_start_children_warm)


if __name__ == "sitecustomize":  # warm_start.py loads it later, under another name
    start(hides_another=True)
