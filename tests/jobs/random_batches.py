"""Prints a hash of the batches of several leaking loaders, and how many it took from each.

Without arguments it takes batches until workers have been renewed. With the output of such a run as
its argument, it takes as many.
"""

import functools
import hashlib
import itertools
import json
import random
import sys
import time

import numpy as np
import torch
from ranklib import worker_pid
from torch.utils.data import DataLoader, get_worker_info

IN_MODULE = random.Random(1)
LEAKS = len(sys.argv) == 1


class Jitter:
    in_class = np.random.RandomState(2)

    def __init__(self):
        self.own = np.random.default_rng(3)
        self.uniform = random.Random(4).uniform

    def __call__(self):
        return (
            self.own.random() + self.uniform(0, 1) + self.in_class.randn() + IN_MODULE.gauss(0, 1)
        )


def add_noise(generator, samples):
    return torch.utils.data.default_collate(samples), generator.random(20_000)


class Samples:
    def __init__(self):
        self.cache, self.transforms, self.lazy = [], [{"jitter": Jitter()}], None

    def __len__(self):
        return 60

    def __getitem__(self, index):
        self.cache.append(np.ones(LEAKS << 17))
        if self.lazy is None:
            self.lazy = torch.Generator().manual_seed(get_worker_info().seed)
        numbers = [index, random.random(), np.random.randn(), self.transforms[0]["jitter"]()]
        numbers += [torch.rand(1).item(), torch.rand(1, generator=self.lazy).item()]
        return torch.tensor([*numbers, self.from_init.random()]), worker_pid()


def prepare(strategy, worker):
    torch.multiprocessing.set_sharing_strategy(strategy)
    get_worker_info().dataset.from_init = np.random.default_rng(worker)


def pretend_to_pin():
    """The thread that pins batches runs only with a GPU."""
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor.clone()
    for module in filter(None, [torch.cuda, getattr(torch, "accelerator", None)]):
        module.is_available = lambda: True
        module.current_device = module.current_device_index = lambda: 0
        module.set_device = module.set_device_index = lambda _: None
        module.current_accelerator = lambda *_, **__: torch.device("cuda")


def epochs_of(method, strategy, persistent, pins):
    loader = DataLoader(
        Samples(),
        2,
        shuffle=True,
        generator=torch.Generator().manual_seed(5),
        num_workers=2,
        multiprocessing_context=method,
        persistent_workers=persistent,
        pin_memory=pins,
        collate_fn=functools.partial(add_noise, np.random.default_rng(6)),
        worker_init_fn=functools.partial(prepare, strategy),
    )
    for epoch in itertools.count():
        for batch in loader:
            yield epoch * (not persistent), batch


def digest(*settings):
    """Of several loaders at once."""
    name = str(settings)
    wanted = None if LEAKS else json.loads(sys.argv[1])[name][0]
    hashed, workers = hashlib.sha256(), {}
    for count, batches in enumerate(zip(*(epochs_of(*one) for one in settings), strict=True), 1):
        for loader, (epoch, ((numbers, pids), noise)) in enumerate(batches):
            hashed.update(numbers.numpy().tobytes() + noise.tobytes())
            workers.setdefault(loader, {}).setdefault(epoch, set()).add(pids[0].item())
        time.sleep(0.03 * LEAKS)
        renewals = [sum(len(pids) - 2 for pids in one.values()) for one in workers.values()]
        if count == wanted or (LEAKS and count > 35 and min(renewals) >= 3):
            return name, [count, hashed.hexdigest()]


if __name__ == "__main__":
    found = [
        digest(("fork", "file_descriptor", False, False), ("fork", "file_system", True, False)),
        digest(("spawn", "file_descriptor", True, False)),
        digest(("forkserver", "file_system", True, False)),
    ]
    if not torch.cuda.is_available():
        pretend_to_pin()
    found.append(digest(("fork", "file_descriptor", True, True)))
    print(json.dumps(dict(found)))
