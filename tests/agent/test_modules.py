"""The agent's modules, imported as those of any package are."""

import json
import random
import sys
from decimal import Decimal

import pytest
from launcher_end import FOLDER

sys.path.insert(0, str(FOLDER))

import agent  # noqa: E402
from agent import generators, renewal_check, stacks, walk  # noqa: E402


@pytest.mark.parametrize(
    "value",
    [None, True, -7, 1e-9, "", '"\\\n\x1e\0é😀', [], [1, ["a"]], {"a": {"b": [False]}}],
    ids=ascii,
)
def test_json_comes_back_the_same_and_has_no_separators(value):
    text = agent.to_json(value)
    assert repr(json.loads(text)) == repr(value) and not {"\n", "\x1e"} & set(text)


def test_what_json_has_no_type_for_is_text():
    assert agent.to_json(Decimal(3)) == '"3"'


def test_a_guard_catches_errors_and_lets_an_interrupt_pass():
    with agent.Guard() as guard:
        raise KeyError
    assert guard.caught == "KeyError"
    with pytest.raises(KeyboardInterrupt), agent.Guard():
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("file", "is_users"),
    [
        ("/home/me/train.py", True),
        ("<string>", True),
        ("/env/lib/python3.12/site-packages/torch/optim.py", False),
        ("/usr/lib/python3.12/queue.py", False),
        ("<rankrun stacks>", False),
        (None, False),
    ],
)
def test_whose_file_it_is(file, is_users):
    agent.load_core()
    assert stacks.is_users(file) is is_users


class Touchy(list):
    def __getattribute__(self, name):
        raise AssertionError(f"the agent has asked for {name}")

    def __len__(self):
        raise AssertionError("the agent has asked for the length")

    def __iter__(self):
        raise AssertionError("the agent has iterated")


def test_the_kind_of_a_thing_is_that_of_its_native_class():
    import numpy
    import torch

    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: None)

    agent.load_core()
    cases = [
        (Touchy(), "container"),
        (bytearray(), "buffer"),
        (numpy.ones(1), "ndarray"),
        (torch.nn.Parameter(torch.ones(1)), "tensor"),
        (torch.Tensor._make_wrapper_subclass(Wrapper, [1]), "instance"),
        (type("dict", (), {})(), "instance"),
    ]
    assert [walk.Shapes().of(thing).kind for thing, _ in cases] == [kind for _, kind in cases]


def test_a_walk_enters_a_container_without_calling_its_code():
    agent.load_core()
    agent.core.prepare_thread(None, None)  # which notes the main thread
    outer = Touchy([[0]])
    found = walk.Walk(lambda: not found.near)
    assert found.run()
    number = list(map(id, found.things)).index(id(list.__getitem__(outer, 0)))
    assert (found.names[found.holders[number]], found.names[number]) == ("outer", 0)


class Dataset:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_a_generators_state_is_carried_to_another_dataset():
    import numpy
    import torch

    agent.load_core()
    cases = [
        (random.Random, random.Random.random),
        (numpy.random.RandomState, numpy.random.RandomState.rand),
        (numpy.random.default_rng, numpy.random.Generator.random),
        (lambda seed: torch.Generator().manual_seed(seed), lambda it: torch.rand(1, generator=it)),
    ]
    for make, draw in cases:
        for in_new_worker in (make(2), None):
            old, new = (Dataset(parts=[{"noise": one}]) for one in (make(1), in_new_worker))
            saved = generators.Generators({"dataset": old}).save()
            assert generators.Generators({"dataset": new}).restore(saved)
            assert draw(new.parts[0]["noise"]) == draw(old.parts[0]["noise"]), make


def test_a_new_worker_may_lack_a_cache_but_no_numbers():
    import torch  # noqa: F401 (a worker has it)

    def outcome(attributes):
        return [], generators.Generators({"dataset": Dataset(**attributes)}).marks()

    agent.load_core()
    cases = [
        ({"epoch": 5}, {"epoch": 5}, ""),
        ({"epoch": 6}, {"epoch": 5}, "dataset.epoch"),
        ({"cache": {1: "a", 2: "b"}}, {"cache": {}}, ""),
        ({"losses": [0.5, 0.25]}, {"losses": []}, "dataset.losses"),
    ]
    for old, new, lost in cases:
        assert renewal_check.difference(outcome(old), outcome(new)).rpartition(" ")[2] == lost
