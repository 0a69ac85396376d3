"""Reports which containers have grown since the last censuses, and what they hold."""

from __future__ import annotations

import gc
import os
import sys
import time
from contextlib import nullcontext

from . import Guard, allocators, core, send, stacks, weights
from .places import Place
from .turns import after
from .walk import MOST_ENTERED, Walk

_WALK_SECONDS, _ALL_SECONDS = 0.022, 0.036
_MOST_PAGE_FAULTS = (10 << 20) // os.sysconf("SC_PAGESIZE")
_CENSUSES_KEPT, _MOST_WEIGHED, _MOST_SENT = 4, 24, 6
_MOST_TRIES = 300
_LONGEST_CHAIN, _SHORTEST_CHAIN = 2000, 8

# The launcher's number of each census, with the size of each container by its place.
_past: list[tuple[int, dict[int, int]]] = []
# As last sent. The way to an object depends on what the job is running, and its name should not.
_sent_places: dict[tuple[int, bool], Place] = {}
os.register_at_fork(after_in_child=_past.clear)
os.register_at_fork(after_in_child=_sent_places.clear)


class _Finding:
    def __init__(self, number: int, form: str, count: int) -> None:
        self.number, self.form, self.count = number, form, count
        self.since, self.added, self.capacity = 0, 0, 0
        self.weight, self.is_weighed = weights.Weight(), False
        self.items: set[int] = set()

    def facts(self) -> dict[str, object]:
        return {
            **{name: vars(self)[name] for name in ("form", "count", "added", "since", "capacity")},
            **{name: int(self.weight[name]) for name in ("objects", "shared", "pinned", "device")},
            **{name: self.weight[name] > 0 for name in ("tensors", "graphs", "unsure")},
            "ram": int(self.weight.in_ram()),
        }


class _Census:
    def __init__(self, read_graphs: bool) -> None:
        self.began, self.faults = time.thread_time(), core.page_faults()
        self.walk = Walk(lambda: self._has_used(_WALK_SECONDS, 0.7))
        self.shapes = self.walk.shapes
        self.scale = weights.Scale(self.walk, self._must_stop, read_graphs)
        self.sizes: dict[int, int] = {}
        self.growing: list[_Finding] = []
        self.large: list[_Finding] = []
        self.places: dict[tuple[int, bool], Place] = {}

    def _has_used(self, seconds: float, share_of_pages: float) -> bool:
        """After a fork, even reading an object copies its page."""
        return (
            time.thread_time() - self.began > seconds
            or core.page_faults() - self.faults > share_of_pages * _MOST_PAGE_FAULTS
        )

    def _must_stop(self) -> bool:
        return self._has_used(_ALL_SECONDS, 1)

    def take(self) -> bool:
        """Returns whether it got through all that is the user's."""
        is_whole = self.walk.run()
        for at, number in enumerate(self.walk.measurable):
            if at % 32 == 0 and self._must_stop():
                is_whole = False
                break
            with Guard() as guard:
                self._measure(number)
            is_whole &= not guard.caught
        self.large.sort(key=lambda finding: -finding.count)
        for finding in self.growing[: 4 * _MOST_WEIGHED] + self.large[:_MOST_WEIGHED]:
            if self._must_stop():
                return is_whole and not finding.added
            with Guard() as guard:
                self._weigh(finding)
                finding.is_weighed = True
            is_whole &= not guard.caught
        return is_whole

    def _place_of(self, number: int, aspect: str) -> int:
        holder = self.walk.things[self.walk.holders[number]]
        return hash((id(holder), self.walk.names[number], aspect))

    def _measure(self, number: int) -> None:
        thing = self.walk.things[number]
        shape = self.shapes.of(thing)
        if shape.kind == "container":
            count = shape.base.__len__(thing)
            if not self._compare(number, "items", count) and count > MOST_ENTERED:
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
            self._compare(number, "elements", weights.bytes_in(thing, shape.base))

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
        for census, sizes in reversed(_past):
            earlier = sizes.get(place, later + 1)
            if earlier >= later:
                break
            rises, later = rises + 1, earlier
            finding = finding or _Finding(number, form, count)
            finding.since, finding.added = census, count - earlier
        if finding is None or rises < min(2, sum(place in sizes for _, sizes in _past)):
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
            samples = self._new_items(finding, thing)
            finding.items = {id(sample[-1]) for sample in samples}
            each = scale.mean(samples)
            each["objects"] += 40 if base.__name__ != "list" else 8
        else:
            samples, share = weights.filled(thing, base, 24)
            return self._weigh_large(finding, scale.mean(samples).times(share))
        finding.weight = each.times(finding.added)

    def _new_items(self, finding: _Finding, thing: object) -> list[list[object]]:
        base = self.shapes.of(thing).base
        if finding.form == "cache":
            finding.capacity = base.cache_info(thing).maxsize or 0
            return self._newest_results(finding, thing)
        if base.__name__ == "deque":
            finding.capacity = base.maxlen.__get__(thing) or 0
        if base.__name__ != "list":
            return weights.newest(thing, base, 8)
        # Not the very last, which a variable may hold too, or a backward pass be freeing.
        reach = max(finding.added, min(finding.count, 3))
        places = {finding.count - 1 - max(1, reach * at // 8) % finding.count for at in range(8)}
        return [[base.__getitem__(thing, place)] for place in places]

    def _newest_results(self, finding: _Finding, cache: object) -> list[list[object]]:
        if finding.capacity and finding.count > 20_000:
            return []  # asking would go through all of them
        held = gc.get_referents(cache)
        table = next(one for one in held if type(one) is dict and len(one) == finding.count)
        if not finding.capacity:
            return weights.newest(table, self.shapes.of(table).base, 8)
        keys = set(map(id, list(table)[-8:]))
        return [held[at : at + 2] for at, one in enumerate(held) if id(one) in keys]

    def _weigh_large(self, finding: _Finding, each: weights.Weight) -> None:
        """Its items may be filled in, or grow, while their number stays."""
        finding.weight = each.times(finding.count)
        size = int(finding.weight.in_all())
        filling = self._compare(finding.number, "contents", size)
        if filling is not None:
            filling.weight = finding.weight.times(filling.added / size)
            filling.count, filling.is_weighed = finding.count, True

    def _alike(self, findings: list[_Finding]) -> list[list[_Finding]]:
        """Groups three or more items of one container, or attributes of one name and class."""
        walk = self.walk
        groups: dict[object, list[_Finding]] = {}
        for finding in findings:
            number = finding.number
            holder = walk.things[walk.holders[number]]
            is_variable = walk.holders[walk.holders[number]] < 0
            within = id(holder) if walk.is_item[number] or is_variable else id(type(holder))
            name = None if walk.is_item[number] else walk.names[number]
            groups.setdefault((within, name, finding.since), []).append(finding)
        return [
            part
            for group in groups.values()
            for part in ([group] if len(group) > 2 else [[one] for one in group])
        ]

    def holders(self) -> list[tuple[Place, _Finding]]:
        weighed = [one for one in self.growing if one.is_weighed]
        for one in weighed:
            # What another variable holds is not this one's doing, unless both of them grow.
            if not any(one.items & other.items for other in weighed if other is not one):
                lent_share = one.weight["lent"] / max(one.weight.in_all(), 1)
                one.weight = one.weight.times(max(1 - lent_share, 0))
        found = []
        for first, *others in self._alike(weighed):
            for other in others:
                first.weight += other.weight
                first.count, first.added = first.count + other.count, first.added + other.added
            found.append((self._place(first.number, bool(others)), first))
        found.sort(key=lambda one: (one[1].weight["unsure"] <= 0, -one[1].weight.in_all()))
        large = [one for one in self.large if one.is_weighed]
        large.sort(key=lambda one: -one.weight["objects"])
        return found[:_MOST_SENT] + [(self._place(one.number, False), one) for one in large[:2]]

    def _place(self, number: int, is_one_of_many: bool) -> Place:
        key = self._place_of(number, ""), is_one_of_many
        self.places[key] = _sent_places.get(key) or Place(self.walk, number, is_one_of_many)
        return self.places[key]


def _take(number: int, read_graphs: bool) -> tuple[bool, list[tuple[Place, _Finding]]]:
    census = _Census(read_graphs)
    torch = getattr(sys.modules.get("torch"), "_C", None)
    try:
        with torch.DisableTorchFunction() if torch else nullcontext():
            is_whole = census.take()
        _past.append((number, census.sizes))
        del _past[:-_CENSUSES_KEPT]
        holders = census.holders()
        _sent_places.clear()
        _sent_places.update(census.places)
        return is_whole, holders
    finally:
        census.__dict__.clear()  # it is in a cycle, and must not keep the job's objects alive


def take(number: int, tries: int = 0) -> None:
    running = {frame.f_code.co_name for frame in stacks.frames_of_all_threads()}
    is_in_backward = "backward" in running or "grad" in running  # it frees graphs without the GIL
    if is_in_backward and tries < _MOST_TRIES:
        return after(0.003, "census", lambda: take(number, tries + 1))
    figures = {}
    with Guard():
        figures = allocators.figures()
    is_whole, holders = _take(number, not is_in_backward)
    facts = [{**place.facts(), **finding.facts()} for place, finding in holders]
    send("census", number=number, is_whole=is_whole, holders=facts, **figures)
