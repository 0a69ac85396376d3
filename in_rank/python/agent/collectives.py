"""Reads how many collectives a rank has entered, and which one its main thread is in."""

from __future__ import annotations

import sys

from . import TYPE_CHECKING, Guard, stacks

if TYPE_CHECKING:
    from typing import Any

_MOST_GROUPS, _MOST_MEMBERS_TOLD = 32, 16
C10D = f"{sys.modules['torch'].__path__[0]}/distributed/distributed_c10d.py"


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def _counts_of(group: Any) -> list[dict[str, Any]]:
    """For each of its backends, by a key that is the same on all members and on no other rank."""
    name, members, found = _world().pg_names[group], _world().pg_group_ranks.get(group), []
    with Guard():  # a backend may not count
        for backend in dict.fromkeys(map(group._get_backend, group._device_types)):
            size, options = backend.size(), getattr(backend, "options", None)
            found.append(
                {
                    "group": f"{backend.name()}:{name}:{next(iter(members or [0]))}:{size}",
                    "size": size,
                    "ranks": list(members) if members and size <= _MOST_MEMBERS_TOLD else [],
                    "place": backend.rank(),
                    "entered": backend._get_sequence_number_for_group(),
                    "timeout": int(options._timeout.total_seconds() * 1000) if options else 0,
                }
            )
    return found


def counts() -> list[dict[str, Any]]:
    groups = list(getattr(_world(), "pg_names", ()))[:_MOST_GROUPS]
    return [count for group in groups for count in _counts_of(group)]


def call_in() -> dict[str, object]:
    """The function of torch.distributed that the main thread is in, for what is not recorded."""
    frames = stacks.main_frames()
    if frames[0].f_code.co_filename != C10D:
        return {}
    frame = [one for one in frames if one.f_code.co_filename == C10D][-1]
    call, given = frame.f_code.co_name, stacks.variables_of(frame)
    group = given.get("group") or _world().default_pg
    if call == "destroy_process_group" or group not in _world().pg_names:
        return {}
    count = _counts_of(group)[0]
    facts = {"call": call, "group": count["group"]}
    if call in ("send", "recv"):
        peer = _world().pg_group_ranks[group].get(given.get("src", given.get("dst")))
        facts["peer"] = given.get("group_src", given.get("group_dst")) if peer is None else peer
    elif "group" in given and not call.endswith("_group"):
        facts["number"] = count["entered"]
    return facts
