"""For --preload auto: notes which files a rank imports, and what it changes around them."""

from __future__ import annotations

import os
import sys

from . import run_folder, send, stacks

# Those that are worth preloading, and known to bear it.
_LIBRARIES = {"accelerate", "numpy", "torch", "transformers"}


def _settings() -> dict[bytes, bytes]:
    """The variables, and beside them any stream that has been replaced."""
    settings: dict[bytes, bytes] = os.environb._data.copy()  # type: ignore[attr-defined]
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is not getattr(sys, f"__{name}__"):
            settings[f"sys.{name}".encode()] = b"replaced"
    return settings


# Names of modules, or their files.
asked_for: dict[str, None] = {}
_last_seen = _settings()
# Each value's place in asked_for; -1 for those that the rank was started with.
_changes: dict[bytes, tuple[int, bytes | None]] = {
    key: (-1, value) for key, value in _last_seen.items()
}
_pid, _threads = os.getpid(), os.environ.get("OMP_NUM_THREADS")


def note_settings() -> None:
    variables = _settings()
    if variables != _last_seen:
        for key in {*variables, *_last_seen}:
            if variables.get(key) != _last_seen.get(key):
                place = _changes[key][0] if key in _changes else len(asked_for)
                _changes[key] = place, variables.get(key)
        _last_seen.clear()
        _last_seen.update(variables)


def _patchers(names: dict[str, object]) -> set[str]:
    """The modules that the functions and classes among these were defined in."""
    from types import FunctionType

    from .walk import members_of

    values = list(names.values())
    found = [one.__globals__.get("__name__") for one in values if type(one) is FunctionType]
    found += [members_of(one).get("__module__") for one in values if issubclass(type(one), type)]
    return {name for name in found if type(name) is str}


def _has_set_defaults() -> bool:
    torch = sys.modules["torch"]
    device = getattr(sys.modules.get("torch.utils._device"), "CURRENT_DEVICE", None)
    return torch.get_default_dtype() != torch.float32 or device is not None


def save() -> None:
    """auto_preload.py reads the file. It has checksums, since values may be secrets."""
    if os.getpid() != _pid or os.environ.get("LOCAL_RANK", "0") != "0":
        return
    import marshal
    import zlib

    # A lazy module would load itself at any ordinary access.
    loaded = {
        name: object.__getattribute__(module, "__dict__")
        for name, module in list(sys.modules.items())
        if issubclass(type(module), type(sys))
    }
    files = {name: names.get("__file__") for name, names in loaded.items()}
    files = {name: file if type(file) is str else None for name, file in files.items()}
    by_file = {file: name for name, file in files.items() if loaded[name].get("__name__") == name}
    listed = [name for name in loaded if name.partition(".")[0] in _LIBRARIES]
    facts = {
        "order": [by_file.get(asked, asked) for asked in list(asked_for)],
        "files": files,
        "own": {name for name, file in files.items() if stacks.is_users(file)},
        "patchers": {name: _patchers(loaded[name]) for name in listed},
        "cpus": os.sched_getaffinity(_pid),
        "module": getattr(loaded["__main__"].get("__spec__"), "name", "").replace(".__main__", ""),
        "threads": _threads,
        "has_set_defaults": _has_set_defaults(),
        "changes": {
            os.fsdecode(key): (place, value and zlib.crc32(value))
            for key, (place, value) in _changes.items()
        },
    }
    with open(f"{run_folder}/imports.{_pid}", "wb") as file:
        marshal.dump(facts, file)
    os.replace(file.name, f"{run_folder}/imports")
    send("imports")
