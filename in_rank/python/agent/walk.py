"""Finds the containers that a process's variables lead to, without calling any code of theirs.

So it uses no isinstance, getattr, len or hash on what it meets. It makes few new containers of its
own, which would set the garbage collector off.
"""

from __future__ import annotations

import gc
import sys
from collections import OrderedDict, deque
from itertools import islice
from types import (
    FrameType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
)

from . import TYPE_CHECKING, stacks

if TYPE_CHECKING:
    from functools import _CacheInfo
    from typing import Callable, Iterable, Iterator, Mapping, Protocol, Sequence

    from torch import UntypedStorage

    Name = str | int  # a variable's or attribute's, or a key

    class Native(Protocol):
        """A built-in class, whose members no subclass can override. Each has only some of these."""

        __name__: str
        __len__: Callable[[object], int]
        __iter__: Callable[[object], Iterator[object]]
        __sizeof__: Callable[[object], int]  # type: ignore[assignment]
        items: Callable[[object], Sequence[tuple[object, object]]]
        cache_info: Callable[[object], _CacheInfo]
        untyped_storage: Callable[[object], UntypedStorage]

        def __getattr__(self, name: str) -> MethodDescriptorType: ...


# A container with more items is weighed from a sample, and not entered.
MOST_ENTERED = 64
_MOST_FRAMES = 1000
SETS = "set", "frozenset"
mro_of = type.__dict__["__mro__"].__get__
members_of = type.__dict__["__dict__"].__get__
name_of = type.__dict__["__name__"].__get__
globals_of = vars(ModuleType)["__dict__"].__get__

_OBJECT = mro_of(object)[0]
_PLAIN_TENSORS = ("Tensor", "TensorBase", "_TensorBase")
_KINDS = {
    **dict.fromkeys(["list", "tuple", "set", "frozenset", "deque", "dict"], "container"),
    **dict.fromkeys(["str", "bytes", "bytearray", "BytesIO", "array"], "buffer"),
    **dict.fromkeys(["int", "float", "NoneType", "builtin_function_or_method", "code"], "plain"),
    **dict.fromkeys(["TensorBase", "_TensorBase"], "tensor"),
    **{name: name for name in ["ndarray", "module", "type", "function", "generator"]},
    "_lru_cache_wrapper": "cache",
}


def file_of(cls: type) -> str:
    name = members_of(cls).get("__module__")
    module = sys.modules.get(name) if type(name) is str else None
    file = globals_of(module).get("__file__") if issubclass(type(module), ModuleType) else None
    return file if type(file) is str else "<string>" if name == "__main__" else "<frozen>"


class Shape:
    """How to look into the objects of one class."""

    def __init__(self, cls: type) -> None:
        self.cls, self.kind, self.is_users = cls, "instance", stacks.is_users(file_of(cls))
        self.base: Native = _OBJECT
        self.dict: Callable[[object], dict[str, object]] | None = None
        self.slots: dict[str, MemberDescriptorType] = {}
        for base in mro_of(cls):
            members = members_of(base)
            is_native = type(members.get("__new__")) is type(len) or "__module__" not in members
            if is_native and name_of(base) in _KINDS and self.kind == "instance":
                self.kind, self.base = _KINDS[name_of(base)], base
            if type(members.get("__dict__")) in (GetSetDescriptorType, MemberDescriptorType):
                self.dict = members["__dict__"].__get__
            if "__slots__" in members:
                self.slots.update(
                    pair for pair in members.items() if type(pair[1]) is MemberDescriptorType
                )
        # A DTensor or a quantized tensor has no data but that of the tensors in its attributes, and
        # even asking for its size can run its Python.
        if self.kind == "tensor" and any(
            "__torch_dispatch__" in members_of(base) and name_of(base) not in _PLAIN_TENSORS
            for base in mro_of(cls)
        ):
            self.kind, self.base = "instance", _OBJECT

    def items(self, container: object) -> Iterable[tuple[object, object]]:
        is_dict = self.base.__name__ == "dict"
        return self.base.items(container) if is_dict else enumerate(self.base.__iter__(container))

    def first(self, container: object) -> object:
        return next(iter(self.items(container)), (None, None))[1]


class Shapes:
    def __init__(self) -> None:
        self.known: dict[int, Shape] = {}

    def of(self, thing: object) -> Shape:
        shape = self.known.get(id(type(thing)))
        return shape or self.known.setdefault(id(type(thing)), Shape(type(thing)))


class Walk:
    """Each thing that it meets has a number, under which it is in all of the lists."""

    def __init__(self, must_stop: Callable[[], bool]) -> None:
        self.shapes, self.must_stop = Shapes(), must_stop
        self.things: list[object] = []
        self.holders: list[int] = []
        self.names: list[Name] = []
        self.is_item: list[bool] = []
        self.measurable: list[int] = []
        self.seen: set[int] = set()
        # The user's own objects are entered before any library's.
        self.near: deque[int] = deque()
        self.far: deque[int] = deque()

    def run(self) -> bool:
        """Returns whether it has been through all that is the user's."""
        for frame in stacks.main_frames(_MOST_FRAMES)[::-1]:
            self._add_frame(frame)
        # Other threads run on, so their variables must not be held.
        for frame in stacks.frames_of_all_threads():
            if stacks.is_users(frame.f_code.co_filename):
                self._add_globals(frame.f_globals)
        entered = 0
        while self.near or self.far:
            if entered % 16 == 0 and self.must_stop():
                break
            queue = self.near or self.far
            self._enter(queue.popleft(), queue)
            entered += 1
        return not self.near

    def _add_frame(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_name == "_worker_loop":
            given = stacks.variables_of(frame)
            roots = {name: given.get(name) for name in ("dataset", "collate_fn", "init_fn")}
            self._add_root(code, roots)
        elif stacks.is_users(code.co_filename):
            self._add_globals(frame.f_globals)
            self._add_root(code, stacks.variables_of(frame))
        elif not stacks.is_agents(frame):
            self.far.append(self._note(frame, -1, "", False))

    def _note(self, thing: object, holder: int, name: Name, is_item: bool) -> int:
        self.things.append(thing)
        self.holders.append(holder)
        self.names.append(name)
        self.is_item.append(is_item)
        return len(self.things) - 1

    def _add_root(self, root: object, variables: Mapping[str, object], name: str = "") -> None:
        self._add_all(variables, self._note(root, -1, name, False), self.near)

    def _add_globals(self, variables: dict[str, object]) -> None:
        if id(variables) not in self.seen:
            self.seen.add(id(variables))
            self._add_root(variables, variables)

    def _add_all(self, variables: Mapping[str, object], holder: int, queue: deque[int]) -> None:
        for name, thing in list(islice(variables.items(), 2000)):
            # A dataset's __getitem__ may be the only way to its module's variables.
            if type(name) is str and (name[:2] != "__" or type(thing) is FunctionType):
                self._add(thing, holder, name, False, queue)

    def _add(
        self, thing: object, holder: int, name: Name, is_item: bool, queue: deque[int]
    ) -> None:
        shape = self.shapes.known.get(id(type(thing))) or self.shapes.of(thing)
        kind = shape.kind
        if kind == "plain" or id(thing) in self.seen:
            return
        if kind == "container":
            if not shape.base.__len__(thing) and shape.dict is None:
                return
            if shape.cls is OrderedDict and not thing:  # a module has a dozen, for hooks
                return
        elif kind == "buffer" and shape.base.__sizeof__(thing) < 65536:
            return
        self.seen.add(id(thing))
        number = self._note(thing, holder, name, is_item)
        if kind in ("container", "cache") or (
            kind in ("tensor", "ndarray", "buffer") and type(name) is str
        ):
            self.measurable.append(number)
        if kind not in ("tensor", "ndarray", "buffer", "cache"):
            (self.near if shape.is_users else queue).append(number)

    def _enter(self, number: int, queue: deque[int]) -> None:
        thing = self.things[number]
        shape = self.shapes.of(thing)
        if type(thing) is FrameType:
            self.things[number] = thing.f_code
            self._add_all(stacks.variables_of(thing), number, queue)
        elif shape.kind == "module":
            if stacks.is_users(globals_of(thing).get("__file__")):
                self._add_globals(globals_of(thing))
        elif shape.kind == "type":
            self._enter_class(thing)
        elif type(thing) is FunctionType:
            self._enter_function(thing)
        elif type(thing) is GeneratorType:
            if thing.gi_frame is not None:
                self._add_frame(thing.gi_frame)
        else:
            if shape.kind == "container":
                self._enter_container(number, shape, queue)
            self._enter_instance(number, shape)

    def _enter_container(self, number: int, shape: Shape, queue: deque[int]) -> None:
        thing = self.things[number]
        if shape.base.__name__ in SETS or shape.base.__len__(thing) > MOST_ENTERED:
            return
        for key, item in list(shape.items(thing)):
            name = key if type(key) is str or type(key) is int else id(key)
            self._add(item, number, name, True, queue)

    def _enter_instance(self, number: int, shape: Shape) -> None:
        thing, queue = self.things[number], self.near if shape.is_users else self.far
        variables = shape.dict(thing) if shape.dict else None
        if type(variables) is dict:
            self._add_all(variables, number, queue)
        for name, slot in shape.slots.items():
            try:
                self._add(slot.__get__(thing), number, name, False, queue)
            except AttributeError:
                pass
        if shape.is_users:
            self._enter_class(shape.cls)

    def _enter_class(self, cls: object) -> None:
        for base in mro_of(cls):
            if -id(base) not in self.seen:
                self.seen.add(-id(base))
                if stacks.is_users(file_of(base)):
                    self._add_root(base, members_of(base), name_of(base))

    def _enter_function(self, function: FunctionType) -> None:
        code = function.__code__
        if not stacks.is_users(code.co_filename):
            return
        self._add_globals(function.__globals__)
        arguments = code.co_varnames[: code.co_argcount]
        variables = dict(zip(arguments[::-1], (function.__defaults__ or ())[::-1]))
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            variables.update((name, value) for value in gc.get_referents(cell))
        self._add_root(code, variables)
