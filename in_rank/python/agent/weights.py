"""Estimates what a container holds from a few of its items, calling no code of theirs."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from itertools import islice
from types import MethodDescriptorType

from . import TYPE_CHECKING, allocators
from .walk import SETS, Shape, Walk, file_of, members_of, mro_of

if TYPE_CHECKING:
    from typing import Callable

    from torch import UntypedStorage
    from torch.autograd.graph import Node

    from .walk import Native

    # By the identity of each piece of memory: where it is, and its size.
    Pieces = dict[object, tuple[str, float]]

_TENSOR_HEADER, _GRAPH_NODE, _PAGE = 500, 700, 4096
_MOST_OBJECTS, _MOST_NODES, _MOST_CHILDREN = 300, 400, 12
_NEVER_PART_OF_AN_ITEM = ("module", "type", "function", "cache")


def _references(things: list[object]) -> list[int]:
    return list(map(sys.getrefcount, things))


_ONLY_HOLDER = [object()]
_WITH_ONE_HOLDER = _references(list(_ONLY_HOLDER))[0]


def newest(container: object, base: Native, count: int) -> list[list[object]]:
    """Each with its key, if it has one. Passing over other items would copy their pages."""
    if base.__name__ == "dict":
        return [list(pair) for pair in islice(reversed(base.items(container)), count)]
    items = base.__iter__(container) if base.__name__ in SETS else base.__reversed__(container)
    return [[item] for item in islice(items, count)]


def spread(container: object, base: Native, count: int) -> list[list[object]]:
    if base.__name__ not in ("list", "tuple"):
        return newest(container, base, count)
    size = base.__len__(container)
    places = sorted({size * at // count for at in range(count)}) if size else []
    return [[base.__getitem__(container, place)] for place in places]


def filled(container: object, base: Native, count: int) -> tuple[list[list[object]], float]:
    """Samples, and the share of the items that they stand for: a list may be mostly None."""
    samples = spread(container, base, count)
    if base.__name__ != "list" or all(sample[0] is not None for sample in samples):
        return samples, 1
    slots = base.__getitem__(container, slice(0, None, base.__len__(container) // 1000 + 1))
    items = [item for item in slots if item is not None]
    return spread(items, base, count), len(items) / len(slots)


def bytes_in(buffer: object, base: Native) -> int:
    """Not its capacity, which grows an eighth at a time and may stand still for many censuses."""
    if base.__name__ == "BytesIO":  # getbuffer would copy it, or make the job's next write fail
        return int(max(base.tell(buffer), base.__sizeof__(buffer) * 8 // 9))
    if base.__name__ == "array":
        return int(base.__len__(buffer) * base.itemsize.__get__(buffer))
    return int(base.__len__(buffer) if base.__name__ == "bytearray" else base.__sizeof__(buffer))


class Weight(Counter):  # type: ignore[type-arg]
    """Bytes of "objects", "heap", "shared", "pinned" and "device" memory, and some counts."""

    def in_ram(self) -> float:
        return float(self["objects"] + self["heap"] + self["shared"] + self["pinned"])

    def in_all(self) -> float:
        return self.in_ram() + float(self["device"])

    def times(self, factor: float) -> Weight:
        return Weight({place: size * factor for place, size in self.items()})


class Scale:
    def __init__(self, walk: Walk, must_stop: Callable[[], bool], may_read_graphs: bool) -> None:
        self.shapes, self.held_by_walk = walk.shapes, walk.seen
        self.must_stop, self.may_read_graphs = must_stop, may_read_graphs
        self.pinned: list[range] | None = None
        self.kept: list[object] = []  # so that no identity is used twice
        self.saved_names: dict[type, list[str]] = {}

    def mean(self, samples: list[list[object]]) -> Weight:
        """What several of the samples lead to belongs to none of them."""
        found: list[Pieces] = []
        for sample in samples:
            if len(found) >= 2 and self.must_stop():
                break
            found.append({})
            self._add(sample, found[-1], 1, 0, False)
        return self._mean_of(found)

    def _mean_of(self, found: list[Pieces]) -> Weight:
        owners = Counter(identity for pieces in found for identity in pieces)
        weight = Weight()
        for pieces in found:
            for identity, (place, size) in pieces.items():
                if owners[identity] == 1:
                    weight[place] += size / len(found)  # type: ignore[assignment]
        return weight

    def _add(
        self, things: list[object], pieces: Pieces, times: float, depth: int, lent: bool
    ) -> None:
        for references, thing in zip(_references(things), things):
            shape = self.shapes.of(thing)
            if id(thing) in pieces or shape.kind in _NEVER_PART_OF_AN_ITEM:
                continue
            is_lent = lent or references - (id(thing) in self.held_by_walk) > _WITH_ONE_HOLDER
            place, size = "objects", self._size_of(thing, shape)
            if shape.kind == "tensor":
                size = _TENSOR_HEADER
                stored = self._add_tensor(thing, pieces, times)
            elif shape.kind == "ndarray":
                size, stored = 112, self._add_array(thing, shape.base, pieces, times)
            else:
                stored = self._pixels_of(thing, shape)
                pieces[-id(thing)] = "heap", stored * times
                place = "heap" if size > _PAGE and shape.kind == "buffer" else place
            pieces[id(thing)] = place, size * times
            if is_lent:
                pieces[id(thing), "lent"] = "lent", (size + stored) * times
            if shape.kind in ("container", "instance", "generator") and depth < 8:
                self._add_children(thing, shape, pieces, times, depth + 1, is_lent)

    def _add_children(
        self, thing: object, shape: Shape, pieces: Pieces, times: float, depth: int, lent: bool
    ) -> None:
        if len(pieces) > 2 * _MOST_OBJECTS:
            return
        size = shape.base.__len__(thing) if shape.kind == "container" else 0
        if size > _MOST_CHILDREN:
            children = [one for item in spread(thing, shape.base, _MOST_CHILDREN) for one in item]
            times *= size / _MOST_CHILDREN
        else:
            children = gc.get_referents(thing)[:100]
        self._add(children, pieces, times, depth, lent)

    def _size_of(self, thing: object, shape: Shape) -> int:
        for base in mro_of(shape.cls):
            method = members_of(base).get("__sizeof__")
            if type(method) is MethodDescriptorType:
                return int(-(-method(thing) // 16) * 16)
        return 0

    def _pixels_of(self, thing: object, shape: Shape) -> int:
        """Pillow keeps them where Python does not count them."""
        if shape.dict is None or "/PIL/" not in file_of(shape.cls):
            return 0
        image = shape.dict(thing)
        size = image.get("_size")
        if image.get("_im", image.get("im")) is None or type(size) is not tuple:
            return 0
        is_grey = image.get("_mode", image.get("mode")) in ("1", "L", "P")
        return int(size[0] * size[1] * (1 if is_grey else 4))

    def _add_array(self, array: object, base: Native, pieces: Pieces, times: float) -> int:
        owner = base.base.__get__(array)
        kind = self.shapes.of(owner).kind
        if kind == "tensor":
            return self._add_tensor(owner, pieces, times)
        if owner is not None and kind != "ndarray":
            return 0  # a view of a file or a buffer
        whole = array if owner is None else owner
        size: int = base.nbytes.__get__(whole)
        pieces[id(whole), "data"] = "heap", size * times
        return size

    def _add_storage(self, tensor: object, pieces: Pieces, times: float) -> int:
        try:
            storage = self.shapes.of(tensor).base.untyped_storage(tensor)
            size: int = storage.nbytes() * (storage.device.type != "meta")
            if storage.device.type != "cpu":
                place = "device"
            elif storage.is_shared():
                place, size = "shared", -(-size // _PAGE) * _PAGE
            else:
                place = "pinned" if self._is_pinned(storage) else "heap"
        except RuntimeError:  # it is sparse, or only wraps others
            return 0
        pieces[storage._cdata, "data"] = place, size * times
        return size

    def _is_pinned(self, storage: UntypedStorage) -> bool:
        if self.pinned is None:
            self.pinned = allocators.pinned_ranges()
        return any(storage.data_ptr() in addresses for addresses in self.pinned)

    def _add_tensor(self, tensor: object, pieces: Pieces, times: float) -> int:
        size = self._add_storage(tensor, pieces, times)
        pieces[id(tensor), "tensor"] = "tensors", 1
        node = self.graph_of(tensor)
        if node is None:
            return size
        self._add_graph(node, -1, pieces, times)
        return 0  # its graph may be what else refers to it

    def graph_of(self, tensor: object) -> Node | None:
        """Asking a view rebuilds its node once its base has changed, as FSDP1's do at each step."""
        base = self.shapes.of(tensor).base
        if not base.requires_grad.__get__(tensor):
            return None
        return base.grad_fn.__get__(base._base.__get__(tensor) if base._is_view(tensor) else tensor)

    def _add_graph(self, head: Node, newer_than: int, pieces: Pieces, times: float) -> None:
        pieces[id(head), "graph"] = "graphs", 1
        waiting, nodes = [head], 0
        while waiting:
            node = waiting.pop()
            if node is None or id(node) in pieces or not newer_than < node._sequence_nr() < 2**62:
                continue
            nodes += 1
            if nodes > _MOST_NODES or not self._add_saved(node, pieces, times):
                pieces[id(head), "unsure"] = "unsure", 1
            if nodes > _MOST_NODES:
                return
            self.kept.append(node)
            pieces[id(node)] = "heap", _GRAPH_NODE * times
            waiting += [child for child, _ in node.next_functions]

    def _add_saved(self, node: Node, pieces: Pieces, times: float) -> bool:
        """The attributes without "raw" would run the user's unpack hooks."""
        cls = type(node)
        if cls not in self.saved_names:
            names = members_of(cls)
            self.saved_names[cls] = [name for name in names if name.startswith("_raw_saved_")]
        for name in self.saved_names[cls]:
            if not self.may_read_graphs:
                return False
            try:
                saved = getattr(node, name)
                for one in saved if type(saved) is tuple else [saved]:
                    tensor = one.data
                    if self.shapes.of(tensor).kind == "tensor":
                        self._add_storage(tensor, pieces, times)
            except AttributeError:  # older versions do not tell
                return False
            except RuntimeError:  # backward has freed it
                pass
        return True

    def chain_of(self, tensor: object, most: int) -> list[Node]:
        """The way back through its graph by each node's oldest input, as `total += loss` makes."""
        chain: list[Node] = []
        node = self.graph_of(tensor)
        while node is not None and len(chain) < most:
            chain.append(node)
            node, oldest = None, 2**62
            for child, _ in chain[-1].next_functions:
                if child is not None and child._sequence_nr() < oldest:
                    node, oldest = child, child._sequence_nr()
        return chain

    def mean_link(self, chain: list[Node]) -> Weight:
        """From two stretches of two links each, as a running average takes two for each step."""
        found: list[Pieces] = [{}, {}]
        for pieces, start in zip(found, (2, 4)):
            self._add_graph(chain[start], chain[start + 2]._sequence_nr(), pieces, 0.5)
        return self._mean_of(found)
