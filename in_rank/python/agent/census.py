"""Tells which containers have grown since the last censuses, and what they hold."""

from __future__ import annotations

import gc
import os
import sys
import time
from contextlib import nullcontext

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sitecustomize import Agent

_WALK_SECONDS, _ALL_SECONDS = 0.022, 0.036
_MOST_PAGE_FAULTS = (10 << 20) // os.sysconf("SC_PAGESIZE")
_CENSUSES_KEPT, _MOST_WEIGHED, _MOST_TOLD = 4, 24, 6
_PARTS = "stacks", "walk", "weights", "places", "allocators"
_MOST_TRIES = 300
_LONGEST_CHAIN, _SHORTEST_CHAIN = 2000, 8

# The launcher's number of each census, with the size of each container by its place.
_past: list[tuple[int, int, dict[int, int]]] = []
# As last told. The way to an object depends on what the job is running, and its name should not.
_told_places: dict[tuple[int, int, bool], Any] = {}


class _Finding:
    def __init__(self, number: int, form: str, count: int) -> None:
        self.number, self.form, self.count = number, form, count
        self.since, self.added, self.capacity = 0, 0, 0
        self.weight: Any = None
        self.items: set[int] = set()


class _Census:
    def __init__(
        self, agent: Agent, past: list[tuple[int, dict[int, int]]], read_graphs: bool
    ) -> None:
        self.walks, self.weights, self.past = agent.part("walk"), agent.part("weights"), past
        self.page_faults = agent.core.page_faults
        self.began, self.faults = time.thread_time(), self.page_faults()
        self.shapes = self.walks.Shapes(agent)
        self.walk = self.walks.Walk(self.shapes, lambda: self._has_used(_WALK_SECONDS, 0.7))
        self.scale = self.weights.Scale(self.walks, self.walk, self._must_stop, read_graphs)
        self.sizes: dict[int, int] = {}
        self.growing: list[_Finding] = []
        self.large: list[_Finding] = []
        self.places: dict[tuple[int, int, bool], Any] = {}

    def _has_used(self, seconds: float, share_of_pages: float) -> bool:
        """After a fork, even reading an object copies its page."""
        return (
            time.thread_time() - self.began > seconds
            or self.page_faults() - self.faults > share_of_pages * _MOST_PAGE_FAULTS
        )

    def _must_stop(self) -> bool:
        return self._has_used(_ALL_SECONDS, 1)

    def take(self) -> bool:
        """Returns whether it got through all that is the user's."""
        is_whole: bool = self.walk.run()
        for at, number in enumerate(self.walk.measurable):
            if at % 32 == 0 and self._must_stop():
                is_whole = False
                break
            try:
                self._measure(number)
            except Exception:
                is_whole = False
        self.large.sort(key=lambda finding: -finding.count)
        for finding in self.growing[: 4 * _MOST_WEIGHED] + self.large[:_MOST_WEIGHED]:
            if self._must_stop():
                return is_whole and not finding.added
            try:
                self._weigh(finding)
            except Exception:
                is_whole = False
        return is_whole

    def _place_of(self, number: int, aspect: str) -> int:
        holder = self.walk.things[self.walk.holders[number]]
        return hash((id(holder), self.walk.names[number], aspect))

    def _measure(self, number: int) -> None:
        thing = self.walk.things[number]
        shape = self.shapes.of(thing)
        if shape.kind == "container":
            count = shape.base.__len__(thing)
            if not self._compare(number, "items", count) and count > self.walks.MOST_ENTERED:
                self.large.append(_Finding(number, "items", count))
        elif shape.kind == "cache":
            self._compare(number, "cache", shape.base.cache_info(thing).currsize)
        elif shape.kind == "tensor":
            if self.scale.graph_of(thing) is None:
                self._compare(number, "elements", shape.base.numel(thing))
            else:
                self._compare(number, "chain", self._length_of_chain(thing))
        elif shape.kind == "ndarray":
            self._compare(number, "elements", shape.base.size.__get__(thing))
        else:
            self._compare(number, "elements", self.weights.bytes_in(thing, shape.base))

    def _length_of_chain(self, tensor: object) -> int:
        chain = self.scale.chain_of(tensor, _LONGEST_CHAIN)
        if len(chain) < _LONGEST_CHAIN:
            return len(chain) if len(chain) >= _SHORTEST_CHAIN else 0
        # As if it had grown at this pace since the first node of all was made.
        newest, oldest = chain[0]._sequence_nr(), chain[-1]._sequence_nr()
        return int(newest * (len(chain) - 1) // (newest - oldest))

    def _compare(self, number: int, form: str, count: int) -> _Finding | None:
        """One rise could be a batch that is being put together, so it takes two if there can be."""
        place = self._place_of(number, form)
        self.sizes[place] = later = count
        rises, finding = 0, None
        for census, sizes in reversed(self.past):
            earlier = sizes.get(place, later + 1)
            if earlier >= later:
                break
            rises, later = rises + 1, earlier
            finding = finding or _Finding(number, form, count)
            finding.since, finding.added = census, count - earlier
        if finding is None or rises < min(2, sum(place in sizes for _, sizes in self.past)):
            return None
        self.growing.append(finding)
        return finding

    def _weigh(self, finding: _Finding) -> None:
        thing = self.walk.things[finding.number]
        base, scale = self.shapes.of(thing).base, self.scale
        if finding.form == "chain":
            each = scale.mean_link(scale.chain_of(thing, _SHORTEST_CHAIN))
        elif finding.form == "elements":
            each = scale.mean([[thing]]).times(1 / finding.count)
            del each["lent"]
        elif finding.added:
            samples = self._new_items(finding, thing, base)
            finding.items = {id(sample[-1]) for sample in samples}
            each = scale.mean(samples)
            each["objects"] += 40 if base is not list else 8
        else:
            samples, share = self.weights.filled(thing, base, 24)
            return self._weigh_large(finding, scale.mean(samples).times(share))
        finding.weight = each.times(finding.added)

    def _new_items(self, finding: _Finding, thing: Any, base: Any) -> list[list[Any]]:
        if finding.form == "cache":
            finding.capacity = base.cache_info(thing).maxsize or 0
            return self._newest_results(finding, thing)
        if base.__name__ == "deque":
            finding.capacity = base.maxlen.__get__(thing) or 0
        if base is not list:
            return list(self.weights.newest(thing, base, 8))
        # Not the very last, which a variable may hold too, or a backward pass be freeing.
        reach = max(finding.added, min(finding.count, 3))
        places = {finding.count - 1 - max(1, reach * at // 8) % finding.count for at in range(8)}
        return [[list.__getitem__(thing, place)] for place in places]

    def _newest_results(self, finding: _Finding, cache: Any) -> list[list[Any]]:
        if finding.capacity and finding.count > 20_000:
            return []  # asking would go through all of them
        held = gc.get_referents(cache)
        table = next(one for one in held if type(one) is dict and len(one) == finding.count)
        if not finding.capacity:
            return list(self.weights.newest(table, dict, 8))
        keys = set(map(id, list(table)[-8:]))
        return [held[at : at + 2] for at, one in enumerate(held) if id(one) in keys]

    def _weigh_large(self, finding: _Finding, each: Any) -> None:
        """Its items may be filled in, or grow, while their number stays."""
        finding.weight = each.times(finding.count)
        size = int(finding.weight.in_ram() + finding.weight["device"])
        filling = self._compare(finding.number, "contents", size)
        if filling is not None:
            filling.weight = finding.weight.times(filling.added / size)
            filling.count = finding.count

    def facts(self, places: Any) -> list[dict[str, Any]]:
        weighed = [one for one in self.growing if one.weight is not None]
        for one in weighed:
            # What another variable holds is not this one's doing, unless both of them grow.
            if not any(one.items & other.items for other in weighed if other is not one):
                size = one.weight.in_ram() + one.weight["device"]
                one.weight = one.weight.times(max(1 - one.weight["lent"] / max(size, 1), 0))
        told = []
        for group in places.alike(self.walk, weighed):
            first = group[0]
            for other in group[1:]:
                first.weight += other.weight
                first.count, first.added = first.count + other.count, first.added + other.added
            told.append(self._facts_of(first, places, len(group)))
        told.sort(key=lambda one: -one["ram"] - one["device"] - (one["unsure"] << 40))
        large = [one for one in self.large if one.weight is not None]
        large.sort(key=lambda one: -one.weight["objects"])
        return told[:_MOST_TOLD] + [self._facts_of(one, places, 1) for one in large[:2]]

    def _facts_of(self, finding: _Finding, places: Any, alike: int) -> dict[str, Any]:
        weight, number = finding.weight, finding.number
        key = os.getpid(), self._place_of(number, ""), alike > 1
        place = _told_places.get(key) or places.Place(self.walks, self.walk, number, alike > 1)
        self.places[key] = place
        return {
            "place": place,
            **{name: getattr(finding, name) for name in ("form", "count", "added", "since")},
            **{name: int(weight[name]) for name in ("objects", "shared", "pinned", "device")},
            **{name: int(weight[name] > 0) for name in ("tensors", "graphs", "unsure")},
            "capacity": finding.capacity,
            "ram": int(weight.in_ram()),
        }


def _functions_running(agent: Agent) -> set[str]:
    stacks = map(agent.part("stacks").frames_from, sys._current_frames().values())
    return {frame.f_code.co_name for stack in stacks for frame in stack}


def _take(agent: Agent, number: int, read_graphs: bool) -> tuple[bool, list[dict[str, Any]]]:
    past = [(earlier, sizes) for pid, earlier, sizes in _past if pid == os.getpid()]
    census = _Census(agent, past, read_graphs)
    torch = getattr(sys.modules.get("torch"), "_C", None)
    try:
        with torch.DisableTorchFunction() if torch else nullcontext():
            is_whole = census.take()
        _past.append((os.getpid(), number, census.sizes))
        del _past[:-_CENSUSES_KEPT]
        facts = census.facts(agent.part("places"))
        _told_places.clear()
        _told_places.update(census.places)
        return is_whole, facts
    finally:
        census.__dict__.clear()  # it is in a cycle, and must not keep the job's objects alive


def census(agent: Agent, number: str, tries: int = 0) -> None:
    """The job stands still during a turn, so what is slow or must wait takes several."""
    running = _functions_running(agent)
    if "_find_and_load" in running and not _past:  # start-up
        return
    missing = [part for part in _PARTS if part not in agent.parts]
    is_in_backward = "backward" in running or "grad" in running  # it frees graphs without the GIL
    if missing or (is_in_backward and tries < _MOST_TRIES):
        for part in missing[:1]:
            agent.part(part)
        return agent.after(
            0.02 if missing else 0.003, "census", lambda: census(agent, number, tries + 1)
        )
    figures = agent.call("allocators", "figures") or {}
    is_whole, holders = _take(agent, int(number), not is_in_backward)
    for facts in holders:
        agent.send("holder", **facts.pop("place").facts(), **facts)
    agent.send("census", number=number, is_whole=int(is_whole), **figures)
