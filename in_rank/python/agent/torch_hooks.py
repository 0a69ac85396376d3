"""Tells what a process is to PyTorch: a rank or a loader worker, and how far it has got.

It taps a few private functions, and leaves out one that a version of PyTorch lacks. Each handler
gets the frame that calls the function, and the arguments.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from sitecustomize import Agent

_BACKWARD = "torch.autograd", "_make_grads"
_BATCHES = "torch.utils.data.dataloader", "_get_distributed_settings"
_WORKER = "torch.utils.data._utils.signal_handling", "_set_worker_signal_handlers"
_C10D = "torch.distributed.distributed_c10d"
# The handlers before and after each call.
_TAPS = {
    _BACKWARD: ("on_first_backward", None),
    _BATCHES: ("on_first_batch", None),
    _WORKER: (None, "on_worker"),
    (_C10D, "rendezvous"): (None, "on_dialling"),
    (_C10D, "_new_process_group_helper"): ("on_new_group", None),
    (_C10D, "_update_default_pg"): (None, "on_default_group"),
    ("torch.multiprocessing.spawn", "_prctl_pr_set_pdeathsig"): (None, "on_spawned"),
}
_RENEWS = "RANKRUN_RENEW_LOADERS" in os.environ
_untapped = list(_TAPS)
_stand_ins: dict[tuple[str, str], Any] = {}


def on_defined(agent: Agent) -> None:
    for module, name in list(_untapped):
        names = getattr(sys.modules.get(module), "__dict__", {})
        if name in names:
            _untapped.remove((module, name))
            stand_in = agent.stand_in(names[name], agent.core.tap, *_TAPS[module, name])
            if (module, name) == _WORKER and _RENEWS:
                stand_in = _with_renewal(agent, names[name])
            names[name] = _stand_ins[module, name] = stand_in
            if (module, name) == _BACKWARD:
                agent.send("torch")
    agent.awaited[:] = _untapped


def _untap(agent: Agent, function: tuple[str, str], next_tap: Any = None) -> None:
    """If the job has copied or wrapped the stand-in, a second call of its handler ends here."""
    names, stand_in = vars(sys.modules[function[0]]), _stand_ins.pop(function)
    if names[function[1]] is stand_in:
        real = stand_in.__wrapped__
        names[function[1]] = agent.stand_in(real, next_tap) if next_tap else real


def on_first_backward(agent: Agent, *_: object) -> None:
    # That training goes on shows where a save ends.
    _untap(agent, _BACKWARD, agent.core.tap_steps if "RANKRUN_SAVES_FOLDER" in os.environ else None)
    agent.send("backward")
    if "imports" in agent.parts:
        agent.call("imports", "tell")


def on_first_batch(agent: Agent, *_: object) -> None:
    _untap(agent, _BATCHES)
    agent.send("batches")
    agent.part("stacks")  # once here, rather than in every worker
    if _RENEWS:
        agent.part("loader_shell"), agent.part("loader_renewal"), agent.part("renewal_check")


def on_dialling(agent: Agent, caller: object, arguments: tuple[Any, ...]) -> None:
    url, rank, world_size = (*arguments, -1, -1)[:3]
    variable = os.environ.get
    scheme, _, rest = url.partition("://")
    address, _, port = rest.partition("?")[0].rpartition(":")
    if scheme == "env":
        address, port = variable("MASTER_ADDR", ""), variable("MASTER_PORT", "")
    elif scheme != "tcp":
        address, port = url, ""
    agent.send(
        "dialling",
        address=address.strip("[]"),
        port=port,
        rank=rank if rank >= 0 else variable("RANK", ""),
        world_size=world_size if world_size >= 0 else variable("WORLD_SIZE", ""),
        expects_server=int(variable("TORCHELASTIC_USE_AGENT_STORE") == "True"),
    )


def on_new_group(agent: Agent, caller: FrameType, _: object) -> None:
    if "rendezvous_iterator" in agent.part("stacks").variables_of(agent, caller):
        agent.send("store")


def on_default_group(agent: Agent, _: FrameType, arguments: tuple[Any, ...]) -> None:
    if arguments[0] is None:
        agent.send("left")
    else:
        agent.send("joined", rank=arguments[0].rank(), world_size=arguments[0].size())


def on_spawned(agent: Agent, caller: FrameType, _: object) -> None:
    agent.send("spawned", index=agent.part("stacks").variables_of(agent, caller).get("i", ""))


def on_worker(agent: Agent, loop: FrameType, _: object, renewal: Any = None) -> None:
    given = agent.part("stacks").variables_of(agent, loop)
    is_renewable = hasattr(renewal, "get")
    agent.send(
        "loader",
        index=given.get("worker_id", ""),
        known_as=renewal.shell.pid if is_renewable else os.getpid(),
        persists=int(given.get("persistent_workers") is True),
        is_iterable=int(given.get("dataset_kind") != 0),
        is_renewable=int(is_renewable),
    )
    agent.core.catch_crashes()  # PyTorch has just put its own handlers in place of ours
    if _RENEWS and not is_renewable:
        why = renewal or "its workers could not be prepared for that"
        agent.send("left_alone", why=why, dataset=type(given.get("dataset")).__name__)


def _with_renewal(agent: Agent, real: Any) -> Any:
    """It forks, and so is the only part of the agent that runs on a thread of the job's."""

    def in_new_worker() -> None:
        loop = sys._getframe(1)
        agent.core.stop_thread()
        real()
        renewal = agent.call("loader_shell", "start", loop)
        agent.call("torch_hooks", "on_worker", loop, (), renewal)
        agent.core.start_thread()

    return in_new_worker
