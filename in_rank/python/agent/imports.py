"""For --preload auto: notes which modules a rank imports, and which variables it changes first."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sitecustomize import Agent


def _settings() -> dict[bytes, bytes]:
    """The variables, and beside them any stream that has been replaced."""
    settings: dict[bytes, bytes] = os.environb._data.copy()  # type: ignore[attr-defined]
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is not getattr(sys, f"__{name}__"):
            settings[f"sys.{name}".encode()] = b"replaced"
    return settings


# Names of modules, or their files.
_asked_for: dict[str, None] = {}
_loaded_before = set(sys.modules)
_last_seen = _settings()
# Each value's place in _asked_for; -1 for those that the rank was started with.
_changes: dict[bytes, tuple[int, bytes | None]] = {
    key: (-1, value) for key, value in _last_seen.items()
}
_pid = os.getpid()


def begin(agent: Agent) -> None:
    agent.core.note_imports(_asked_for)


def note_settings(agent: Agent) -> None:
    variables = _settings()
    if variables != _last_seen:
        for key in {*variables, *_last_seen}:
            if variables.get(key) != _last_seen.get(key):
                place = _changes[key][0] if key in _changes else len(_asked_for)
                _changes[key] = place, variables.get(key)
        _last_seen.clear()
        _last_seen.update(variables)


def tell(agent: Agent) -> None:
    """auto_preload.py reads the file. It has checksums, since values may be secrets."""
    if os.getpid() != _pid:
        return
    import marshal
    import zlib

    # A lazy module would load itself at any ordinary look.
    specs = {
        name: object.__getattribute__(module, "__dict__").get("__spec__")
        for name, module in list(sys.modules.items())
        if issubclass(type(module), type(sys)) and name not in _loaded_before
    }
    by_file = {spec.origin: name for name, spec in specs.items() if spec and spec.name == name}
    modules, own = [], set()
    for name in [by_file.get(asked, asked) for asked in list(_asked_for)]:
        spec = specs.get(name)
        if spec and spec.has_location and agent.part("stacks").is_users(agent, spec.origin):
            own.add(name)
        modules.append(name if spec and name not in own else "")
    changes = {
        os.fsdecode(key): (place, value and zlib.crc32(value))
        for key, (place, value) in _changes.items()
    }
    with open(f"{agent.folder}/imports.{_pid}", "wb") as file:
        marshal.dump((modules, own, changes), file)
    os.replace(file.name, f"{agent.folder}/imports")
    agent.send("imports")
