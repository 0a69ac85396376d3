"""Finds the file that an exception is about. Like failures.py, it imports only what is built in."""

from __future__ import annotations

import _io
import errno
import gc
import os

from . import TYPE_CHECKING, stacks

if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_PATH_VARIABLES = ("f", "name", "filename", "file", "filepath", "path", "checkpoint_file")
# torch.save and safetensors drop the errno.
_FAILED_WRITES = ("unexpected pos", "file write failed", "No space left", "quota exceeded")
_MOST_OBJECTS = 20000
_NOT_OF_A_DATASET = {"module", "type", "ABCMeta", "function", "frame"}


def _as_path(name: str, value: object) -> object:
    """Only for types of the standard library, so that no code of the user's runs."""
    if type(value) in (_io.BufferedWriter, _io.BufferedRandom, _io.TextIOWrapper, _io.FileIO):
        return None if getattr(value, "mode", "r") in ("r", "rb") else getattr(value, "name", None)
    is_path = type(value) is str or type(value).__module__.split(".")[0] == "pathlib"
    return str(value) if is_path and name in _PATH_VARIABLES else None


def _paths_near(errors: list[BaseException], frames: list[FrameType]) -> list[str]:
    """Innermost first."""
    paths: list[object] = [error.filename for error in errors if isinstance(error, OSError)]
    for frame in frames:
        variables = stacks.variables_of(frame) or frame.f_globals.copy()
        paths += [_as_path(name, value) for name, value in variables.items()]
    return [os.path.abspath(path) for path in paths if type(path) is str and path[:1] != "<"]


def _failed_write(
    errors: list[BaseException], frames: list[FrameType], text: str
) -> dict[str, object]:
    numbers = {one.errno for one in errors if isinstance(one, OSError)}
    is_quota = errno.EDQUOT in numbers or "Disk quota exceeded" in text
    is_full = errno.ENOSPC in numbers or "No space left on device" in text
    if not is_quota and not is_full and not any(words in text for words in _FAILED_WRITES):
        return {}
    facts: dict[str, object] = {"write": "quota" if is_quota else "full" if is_full else "failed"}
    found = []
    for path in _paths_near(errors, frames)[:32]:
        folder = os.path.realpath(os.path.dirname(path))
        if os.path.isdir(folder):
            space = os.statvfs(folder)
            found.append((not os.path.exists(path), space.f_bavail * space.f_frsize, path, folder))
    if found:
        _, free, path, mount = min(found, key=lambda one: (one[1], one[0]))
        space = os.statvfs(mount)
        while not os.path.ismount(mount):
            mount = os.path.dirname(mount)
        has_no_inodes = space.f_files > 0 and space.f_favail == 0
        size = space.f_blocks * space.f_frsize
        facts.update(path=path, mount=mount, free=free, size=size, no_inodes=has_no_inodes)
    return facts


def _file_read_by(dataset: object) -> str | None:
    """One that it has held open since before the first batch, and that has been read since."""
    from .torch_taps import positions_before_batches

    objects: list[Any] = [dataset]
    seen = {id(dataset)}
    for one in objects:
        is_read = type(one) is _io.FileIO and not one.closed and one.readable() and one.seekable()
        if is_read and positions_before_batches.get(one.fileno(), one.tell()) != one.tell():
            return os.readlink(f"/proc/self/fd/{one.fileno()}")
        if len(objects) < _MOST_OBJECTS and type(one).__name__ not in _NOT_OF_A_DATASET:
            inner = [part for part in gc.get_referents(one)[:200] if id(part) not in seen]
            seen.update(map(id, inner))
            objects += inner
    return None


def _shared_by_workers(frames: list[FrameType]) -> dict[str, object]:
    """Forked workers have one position in each file that they inherit."""
    for frame in (one for one in frames if one.f_code.co_name == "_process_data"):
        loader = getattr(stacks.variables_of(frame).get("self"), "__dict__", {})
        methods = [getattr(worker, "_popen", None) for worker in loader.get("_workers", ())]
        if len(methods) > 1 and getattr(methods[0], "method", "") == "fork":
            path = _file_read_by(loader.get("_dataset"))
            return {"shared_file": path, "workers": len(methods)} if path else {}
    return {}


def facts_of(errors: list[BaseException], frames: list[FrameType], text: str) -> dict[str, object]:
    """The errors are a chain from the last, and the frames are theirs, innermost first."""
    error = errors[0]
    if type(error) is FileExistsError and type(error.filename) is str:
        return {"existing": os.path.abspath(error.filename)}
    return _failed_write(errors, frames, text) or _shared_by_workers(frames)
