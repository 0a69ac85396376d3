"""Carries the state of a loader worker's random generators to its successor.

A generator is known by the way to it from the dataset, since worker_init_fn or the first batch may
have made it anew.
"""

from __future__ import annotations

import functools
import gc
import pickle
import random
import sys
import threading
from collections import deque
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Iterator, Mapping

from . import stacks
from .walk import Shape, Shapes, file_of

if TYPE_CHECKING:
    Step = tuple[str, object]
    Way = tuple[Step, ...]
    # The ways to a generator, its class's name, its state and its pickle.
    Saved = tuple[list[Way], str, object, bytes]

_ALWAYS_ENTERED, _MOST_OBJECTS_ENTERED, _MOST_VISITED = 64, 2000, 100_000
_NUMBERS = (int, float, bool)
_SPAWNED = "n_children_spawned"
_FIELDS = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    FunctionType: ("__defaults__", "__kwdefaults__"),
}


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(one) for one in code.co_consts if type(one) is CodeType)
    return set(code.co_names).union(*inner)


def _state_of(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, sys.modules["torch"].Generator):
        return bytes(generator.get_state().tolist())
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def _set_state(generator: Any, state: Any) -> None:
    torch = sys.modules["torch"]
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def _pickled(generator: object) -> bytes:
    """Older versions of PyTorch cannot pickle theirs."""
    return b"" if type(generator) is sys.modules["torch"].Generator else pickle.dumps(generator)


class Generators:
    def __init__(self, roots: dict[str, object]) -> None:
        torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
        self.shapes = Shapes()
        self.classes: tuple[type, ...] = (random.Random, torch.Generator)
        self.roots: dict[str, object] = {
            "random": vars(random)["_inst"],
            "torch": torch.default_generator,
        }
        if numpy:
            self.classes += (numpy.RandomState, numpy.Generator, numpy.BitGenerator)
            self.roots["numpy"] = numpy.mtrand._rand
        self.roots.update(roots)

    def _is_generator(self, thing: object) -> bool:
        cls = type(thing)
        return issubclass(cls, self.classes) and not issubclass(cls, random.SystemRandom)

    def _parts(self, thing: object, all_items: bool) -> dict[Step, object]:
        shape, cls = self.shapes.of(thing), type(thing)
        parts: dict[Step, object] = {("field", n): getattr(thing, n) for n in _FIELDS.get(cls, ())}
        if shape.kind == "module":
            return self._members(vars(thing), stacks.is_users(vars(thing).get("__file__")))
        if shape.kind == "type" and isinstance(thing, type):
            parts = self._members(vars(thing), stacks.is_users(file_of(thing)))
            parts.update({("base", at): base for at, base in enumerate(thing.__bases__)})
            if thing.__module__ != "__main__":  # which also has the model, and all else
                parts["module", ""] = sys.modules.get(thing.__module__)
        elif type(thing) is FunctionType:
            parts.update(self._variables_of(thing))
        elif shape.kind == "cache" and shape.base.cache_info(thing).currsize <= _ALWAYS_ENTERED:
            results = [one for one in gc.get_referents(thing) if type(one) is not type]
            parts.update({("result", at): one for at, one in enumerate(results)})
        elif shape.kind == "container" and (all_items or self._is_worth_entering(thing, shape)):
            for at, (key, item) in enumerate(shape.items(thing)):
                parts[("item", key) if type(key) in (str, int) else ("nth", at)] = item
        if shape.kind in ("instance", "container", "cache"):
            parts["class", ""] = cls
            own = shape.dict(thing) if shape.dict else vars(thing) if cls is threading.local else {}
            parts.update({("attribute", name): value for name, value in own.items()})
            parts.update({("attribute", name): getattr(thing, name, None) for name in shape.slots})
        return parts

    def _members(self, members: Mapping[str, object], is_users: bool) -> dict[Step, object]:
        return {
            ("attribute", name): value
            for name, value in members.items()
            if self._is_generator(value) or (is_users and name != "__builtins__")
        }

    def _variables_of(self, function: FunctionType) -> dict[Step, object]:
        parts: dict[Step, object] = {}
        is_users = stacks.is_users(function.__code__.co_filename)
        for name in _names_in(function.__code__):
            value = function.__globals__.get(name)
            if is_users or self._is_generator(value):
                parts["global", name] = value
            # The function may import it by itself, and then a new worker has not done so yet.
            for module in (name, f"{function.__globals__.get('__package__')}.{name}"):
                if is_users and value is None and module in sys.modules:
                    parts["import", module] = sys.modules[module]
        for at, cell in enumerate(function.__closure__ or ()):
            parts["cell", at] = next(iter(gc.get_referents(cell)), None)
        return parts

    def _is_worth_entering(self, container: object, shape: Shape) -> bool:
        """A large one is judged by its first item, since reading all would copy their pages."""
        size = shape.base.__len__(container)
        if size <= _ALWAYS_ENTERED:
            return True
        first = shape.first(container)
        if size <= _MOST_OBJECTS_ENTERED and self.shapes.of(first).kind in ("instance", "function"):
            return True
        attributes = self.shapes.of(first).dict
        inside = attributes(first).values() if attributes else ()
        return any(map(self._is_generator, [first, *inside]))

    def _reachable(self) -> Iterator[tuple[Way, object, bool]]:
        """Each thing, by each way to it, and whether the dataset or the user's code holds it."""
        seen: dict[int, object] = {}
        waiting: deque[tuple[object, Way, bool]] = deque([(self.roots, (), True)])
        while waiting and len(seen) < _MOST_VISITED:
            holder, way, is_own = waiting.popleft()
            for step, thing in self._parts(holder, False).items():
                yield (*way, step), thing, is_own
                shape = self.shapes.of(thing)
                is_leaf = shape.kind in ("plain", "buffer", "tensor", "ndarray")
                if id(thing) in seen or self._is_generator(thing):
                    continue
                if not is_leaf or type(thing) in _FIELDS:
                    seen[id(thing)] = thing
                    is_foreign = shape.kind in ("instance", "cache") and not shape.is_users
                    holds_own = not way or shape.is_users or (is_own and not is_foreign)
                    waiting.append((thing, (*way, step), holds_own))

    def find_opaque(self) -> Way:
        """The way to a position that cannot be read, or to a number that other processes share."""
        for way, thing, is_own in self._reachable():
            cls = type(thing)
            is_iterator = hasattr(cls, "__next__") and not hasattr(cls, "seek")
            if (is_own and is_iterator) or cls.__module__ == "multiprocessing.sharedctypes":
                return way
        return ()

    def marks(self) -> dict[Way, object]:
        """What must be the same in two workers that have made the same batches."""
        marks: dict[Way, object] = {}
        for way, thing, is_own in self._reachable():
            shape = self.shapes.of(thing)
            if self._is_generator(thing):
                seeds = getattr(getattr(thing, "bit_generator", None), "_seed_seq", None)
                marks[way] = repr(_state_of(thing)), getattr(seeds, _SPAWNED, 0)
            elif type(thing).__name__ == "SeedSequence":
                marks[way] = getattr(thing, _SPAWNED)
            elif shape.kind == "container":
                marks[(*way, ("length", ""))] = shape.base.__len__(thing)
                if is_own and (
                    shape.base.__name__ == "set" or type(shape.first(thing)) in _NUMBERS
                ):
                    marks[(*way, ("numbers", ""))] = True
            elif is_own and type(thing) in _NUMBERS and thing != sys.modules["os"].getpid():
                marks[way] = repr(thing)
        return marks

    def save(self) -> list[Saved]:
        found: dict[int, tuple[object, list[Way]]] = {}
        for way, thing, _ in self._reachable():
            if self._is_generator(thing):
                found.setdefault(id(thing), (thing, []))[1].append(way)
        return [
            (ways, type(one).__name__, _state_of(one), _pickled(one))
            for one, ways in found.values()
        ]

    def restore(self, saved: list[Saved]) -> bool:
        """Returns whether each has found its place."""
        for kind, name in (step for ways, *_ in saved for way in ways for step in way):
            if kind == "import":
                __import__(str(name))
        known: dict[int, dict[Step, object]] = {}
        taken: set[int] = set()

        def follow(way: Way) -> object:
            thing: object = self.roots
            for step in way:
                if id(thing) not in known:
                    known[id(thing)] = self._parts(thing, True)
                thing = known[id(thing)].get(step)
            return thing

        for ways, name, state, pickled in saved:
            generator = follow(ways[0])
            if type(generator).__name__ != name or id(generator) in taken:
                generator = pickle.loads(pickled) if pickled else sys.modules["torch"].Generator()
            taken.add(id(generator))
            _set_state(generator, state)
            for way in ways:
                if follow(way) is not generator and not _put(follow(way[:-1]), way[-1], generator):
                    return False
        return True


def _put(holder: object, step: Step, generator: object) -> bool:
    kind, key = step
    if kind == "attribute" and holder is not None:
        setattr(holder, str(key), generator)
    elif kind == "global" and type(holder) is FunctionType:
        holder.__globals__[str(key)] = generator
    elif kind == "item" and isinstance(holder, dict):
        holder[key] = generator
    elif kind == "item" and type(holder) is list and type(key) is int and key < len(holder):
        holder[key] = generator
    else:
        return False
    return True
