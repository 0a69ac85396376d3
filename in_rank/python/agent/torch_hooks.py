"""Tells what a process is to PyTorch: a rank or a loader worker, and how far it has got.

It wraps only private functions that return at once, so that it is in no stack of the job's. One
that a version of PyTorch lacks is left out.
"""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sitecustomize import Agent


def _wrap(module: Any, name: str, around: Any) -> None:
    real = getattr(module, name, None)
    if real is not None:
        setattr(module, name, lambda *arguments, **named: around(real, *arguments, **named))


def _on_first_call(module: Any, name: str, then: Any) -> None:
    def once(real: Any, *arguments: Any, **named: Any) -> Any:
        setattr(module, name, real)
        then()
        return real(*arguments, **named)

    _wrap(module, name, once)


def _hook_backward(agent: Agent, module: Any) -> None:
    if hasattr(module, "_make_grads"):
        agent.send("torch")
    told_at = 0.0

    def each_step(real: Any, *arguments: Any, **named: Any) -> Any:
        """That training goes on shows that a save is over."""
        nonlocal told_at
        if time.monotonic() - told_at > 0.05:
            told_at = time.monotonic()
            agent.send("backward")
        return real(*arguments, **named)

    def begin() -> None:
        agent.send("backward")
        agent.call("questions", "keep_listening")
        if "imports" in agent.parts:
            agent.call("imports", "tell")
        if "RANKRUN_SAVES_FOLDER" in os.environ:
            _wrap(module, "_make_grads", each_step)

    _on_first_call(module, "_make_grads", begin)


def _hook_batches(agent: Agent, module: Any) -> None:
    def begin() -> None:
        agent.send("batches")
        agent.call("questions", "keep_listening")
        if "RANKRUN_RENEW_LOADERS" in os.environ:  # once here, rather than in every worker
            agent.part("loader_shell"), agent.part("loader_renewal")

    _on_first_call(module, "_get_distributed_settings", begin)


def _hook_groups(agent: Agent, module: Any) -> None:
    def on_store(result: object) -> object:
        agent.send("store")
        return result

    def rendezvous(real: Any, *arguments: Any, **named: Any) -> Any:
        steps = real(*arguments, **named)
        agent.call("torch_hooks", "tell_dialling", *arguments[:3])
        return map(on_store, steps)

    def update_default_pg(real: Any, group: Any) -> None:
        real(group)
        agent.call("torch_hooks", "tell_joined", group)

    _wrap(module, "rendezvous", rendezvous)
    _wrap(module, "_update_default_pg", update_default_pg)


def tell_dialling(agent: Agent, url: str, rank: int = -1, world_size: int = -1) -> None:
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


def tell_joined(agent: Agent, group: Any) -> None:
    if group is None:
        agent.send("left")
    else:
        agent.send("joined", rank=group.rank(), world_size=group.size())
        agent.call("questions", "keep_listening")


def _hook_spawn(agent: Agent, module: Any) -> None:
    def in_new_process(real: Any, *arguments: object) -> None:
        real(*arguments)
        agent.send("spawned", index=sys._getframe(2).f_locals.get("i", ""))

    _wrap(module, "_prctl_pr_set_pdeathsig", in_new_process)


def _hook_loaders(agent: Agent, module: Any) -> None:
    def in_new_worker(real: Any) -> None:
        """PyTorch's handlers would replace faulthandler's, which passes a crash on to them."""
        import faulthandler

        dumps_crashes = agent.fd >= 0 and agent.dumps_crashes and faulthandler.is_enabled()
        if dumps_crashes:
            faulthandler.disable()
        real()
        if dumps_crashes:
            faulthandler.enable(agent.fd, all_threads=False)
        agent.call("torch_hooks", "begin_worker", sys._getframe(2), renews)

    renews = "RANKRUN_RENEW_LOADERS" in os.environ
    _wrap(module, "_set_worker_signal_handlers", in_new_worker)


def begin_worker(agent: Agent, loop: Any, renews: bool) -> None:
    renewal: Any = agent.call("loader_shell", "start", loop) if renews else None
    given = loop.f_locals
    agent.send(
        "loader",
        index=given.get("worker_id", ""),
        known_as=renewal.shell.pid if hasattr(renewal, "get") else os.getpid(),
        persists=int(given.get("persistent_workers") is True),
        is_iterable=int(given.get("dataset_kind") != 0),
        is_renewable=int(hasattr(renewal, "get")),
    )
    agent.call("questions", "keep_listening")
    if renews and not hasattr(renewal, "get"):
        why = renewal or "its workers could not be prepared for that"
        agent.send("left_alone", why=why, dataset=type(given.get("dataset")).__name__)


_HOOKS = {
    "torch.autograd": _hook_backward,
    "torch.utils.data.dataloader": _hook_batches,
    "torch.distributed.distributed_c10d": _hook_groups,
    "torch.multiprocessing.spawn": _hook_spawn,
    "torch.utils.data._utils.signal_handling": _hook_loaders,
}


def hook_imported(agent: Agent) -> None:
    for name, hook in _HOOKS.items():
        if name in sys.modules:
            hook(agent, sys.modules[name])


def find_spec(agent: Agent, name: str, path: Any) -> Any:
    """As the other finders do, but has a module hooked once it has run."""
    if name not in _HOOKS:
        return None
    others = (finder for finder in sys.meta_path if finder is not agent)
    spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in others)))
    # A loader that serves many modules, as a zip file's does, must not be changed.
    if getattr(spec.loader, "name", None) == name:

        def exec_module(module: Any) -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            _HOOKS[name](agent, module)

        spec.loader.exec_module = exec_module
    return spec
