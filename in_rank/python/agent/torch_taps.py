"""Reports what a process is to PyTorch: a rank or a loader worker, and how far it has got.

It taps a few private functions, and leaves out one that a version of PyTorch lacks. Each handler
gets the frame that calls the function, and the arguments.
"""

from __future__ import annotations

import os
import sys

from . import (
    DEBUGS_FAILURES,
    NOTES_IMPORTS,
    TYPE_CHECKING,
    Guard,
    awaited,
    core,
    send,
    stacks,
    stand_in,
)

if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

_BACKWARD = "torch.autograd", "_make_grads"
_BATCHES = "torch.utils.data.dataloader", "_get_distributed_settings"
_WORKER = "torch.utils.data._utils.signal_handling", "_set_worker_signal_handlers"
_C10D = "torch.distributed.distributed_c10d"
_LEAVING = _C10D, "destroy_process_group"
_RENEWS = "RANKRUN_RENEW_LOADERS" in os.environ
# Each function that has been tapped, and its stand-in.
_tapped: dict[tuple[str, str], tuple[object, object]] = {}
# Of the open files, to see later which of them the loader's workers have moved in.
positions_before_batches: dict[int, int] = {}


def tap_defined() -> None:
    for function in list(_untapped):
        names, name = getattr(sys.modules.get(function[0]), "__dict__", {}), function[1]
        if name in names:
            real, handlers = names[name], _untapped.pop(function)
            if function == _WORKER and _RENEWS:
                names[name] = _with_renewal(real)
            elif function == _LEAVING:
                names[name] = _with_debugger(real)
            else:
                names[name] = stand_in(real, core.tap, *handlers)
            _tapped[function] = real, names[name]
            if function == _BACKWARD:
                send("torch")
    awaited[:] = _untapped


def _untap(function: tuple[str, str], counts_passes: bool = False) -> None:
    """If the job has copied or wrapped the stand-in, a second call of its handler ends here."""
    names, (real, tapped) = vars(sys.modules[function[0]]), _tapped.pop(function)
    if names[function[1]] is tapped:
        names[function[1]] = stand_in(real, core.tap_backward) if counts_passes else real


def uses_cuda() -> bool:
    return getattr(sys.modules.get("torch.cuda"), "_initialized", False) is True


def _tap_labels() -> None:
    """PyTorch labels each step for its profiler. Unlike an optimizer's hooks, that is out of
    torch.compile's sight. The operator stays the same object, as TorchScript and FX know it."""
    operator = sys.modules["torch"].ops.profiler._record_function_enter_new
    kind = type(operator)
    if kind.__mro__[1].__name__ != kind.__name__:
        tap: Any = stand_in(operator.__call__, core.tap_label)
        members = {"__call__": staticmethod(tap), "__module__": kind.__module__}
        operator.__class__ = type(kind.__name__, (kind,), members)


def _watch_pace() -> None:
    with Guard():
        _tap_labels()
    with Guard():
        from . import tallies

        tallies.watch(follows_peers=False)


def on_first_backward(caller: FrameType, _: object) -> None:
    _untap(_BACKWARD, counts_passes=True)
    _watch_pace()
    files = [frame.f_code.co_filename for frame in stacks.frames_from(caller)]
    # In a closure, whose step began before the tap.
    if core.steps()[0] == 0 and any(file.endswith("/torch/optim/optimizer.py") for file in files):
        core.tap_label(str, "Optimizer.step#")
    core.note_pass()
    if uses_cuda():
        from . import allocators

        send("gpu", **allocators.main_gpu())
    send("backward", on_gpu=uses_cuda())
    if NOTES_IMPORTS:
        from . import imports

        imports.save()


def on_first_batch(*_: object) -> None:
    _untap(_BATCHES)
    send("batches")
    _watch_pace()
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            positions_before_batches[fd] = os.lseek(fd, 0, os.SEEK_CUR)
        except OSError:
            pass
    if _RENEWS:
        from . import loader_renewal  # noqa: F401 (once here, rather than in every worker)


def on_save(*_: object) -> None:
    """Such a save may hold no more than the one before it."""
    if isinstance(stacks.being_handled(), Exception):
        send("saves_on_error")


def on_dialling(caller: object, arguments: tuple[Any, ...]) -> None:
    url, rank, world_size = (*arguments, -1, -1)[:3]
    variable = os.environ.get
    scheme, _, rest = url.partition("://")
    address, _, port = rest.partition("?")[0].rpartition(":")
    if scheme == "env":
        address, port = variable("MASTER_ADDR", ""), variable("MASTER_PORT", "")
    elif scheme != "tcp":
        address, port = url, ""
    send(
        "dialling",
        address=address.strip("[]"),
        port=port,
        rank=rank if rank >= 0 else variable("RANK", ""),
        world_size=world_size if world_size >= 0 else variable("WORLD_SIZE", ""),
        expects_server=variable("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def on_new_group(caller: FrameType, _: object) -> None:
    if "rendezvous_iterator" in stacks.variables_of(caller):
        send("store")
    from . import flight_recorder

    flight_recorder.turn_on()


def tell_of_exception() -> None:
    error = stacks.being_handled()
    if isinstance(error, Exception):
        from . import failures

        failures.on_leaving_group(error)


def on_default_group(_: FrameType, arguments: tuple[Any, ...]) -> None:
    if arguments[0] is None:
        from . import tallies

        send("left")
        tallies.send_last()
        tell_of_exception()
    else:
        from . import turns

        send("joined", rank=arguments[0].rank(), world_size=arguments[0].size())
        if arguments[0].size() > 1:
            turns.answer(b"watch")


def on_spawned(caller: FrameType, _: object) -> None:
    send("spawned", index=stacks.variables_of(caller).get("i", ""))


def on_worker(loop: FrameType, _: object, shell_pid: int = 0) -> None:
    given = stacks.variables_of(loop)
    send(
        "loader",
        index=given.get("worker_id", ""),
        known_as=shell_pid or os.getpid(),
        persists=given.get("persistent_workers") is True,
        is_iterable=given.get("dataset_kind") != 0,
        is_renewable=shell_pid != 0,
    )
    core.catch_crashes()  # PyTorch has just put its own handlers in place of ours


def _with_renewal(real: Callable[[], None]) -> object:
    """It forks, and so runs on a thread of the job's."""

    def in_new_worker() -> None:
        loop = sys._getframe(1)
        core.stop_thread()
        real()
        shell_pid, why = 0, "its workers could not be prepared for that"
        with Guard():
            from . import loader_renewal

            shell_pid, why = loader_renewal.start(loop)
        with Guard():
            on_worker(loop, (), shell_pid)
            if why:
                dataset = stacks.variables_of(loop).get("dataset")
                send("left_alone", why=why, dataset=type(dataset).__name__)
        core.start_thread()

    return in_new_worker


def _with_debugger(real: object) -> object:
    from . import debugger

    tapped = stand_in(real, debugger.before_leaving_group)
    vars(sys.modules["torch.distributed"])[_LEAVING[1]] = tapped
    return tapped


# The handlers before and after each call.
_untapped: dict[tuple[str, str], tuple[core.Handler, core.Handler]] = {
    _BACKWARD: (on_first_backward, None),
    _BATCHES: (on_first_batch, None),
    _WORKER: (None, on_worker),
    (_C10D, "rendezvous"): (None, on_dialling),
    (_C10D, "_new_process_group_helper"): (on_new_group, None),
    (_C10D, "_update_default_pg"): (None, on_default_group),
    ("torch.multiprocessing.spawn", "_prctl_pr_set_pdeathsig"): (None, on_spawned),
}
if DEBUGS_FAILURES:
    _untapped[_LEAVING] = None, None
if "RANKRUN_SAVES_FOLDER" in os.environ:
    _untapped["torch.serialization", "_check_save_filelike"] = on_save, None
