"""Training loops that leak, each in a way that people report. $BUG names the one to run.

Every loop also keeps a list of floats, which grows for ever and is never the cause.
"""

import collections
import ctypes
import functools
import io
import logging
import logging.handlers
import os
import queue
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

MIB = 1 << 18  # in floats
step_times: list[float] = []
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)


def steps(source: Any = range(3000)) -> Iterator[Any]:
    for item in source:
        optimizer.zero_grad()
        model(torch.randn(4, 256)).square().mean().backward()
        optimizer.step()
        step_times.append(time.time())
        time.sleep(0.025)
        yield item


def validation_loss() -> Any:
    return model(torch.randn(256, 256)).square().mean()


def losses_with_graphs() -> None:
    val_losses = []
    for _ in steps():
        val_losses.append(validation_loss())


def running_total() -> None:
    total = 0
    for _ in steps():
        total += validation_loss()


class AverageMeter:
    def __init__(self) -> None:
        self.sum, self.count = 0, 0

    def update(self, value: Any) -> None:
        self.sum += value
        self.count += 1


def meter() -> None:
    meters = {"loss": AverageMeter(), "time": AverageMeter()}
    for _ in steps():
        meters["loss"].update(validation_loss())
        meters["time"].update(0.1)


def history_by_name() -> None:
    history = collections.defaultdict(list)
    for step in steps():
        history["step"].append(step)
        history["logits"].append(np.ones(MIB, np.float32))


def views_of_outputs() -> None:
    first_tokens = []
    for _ in steps():
        first_tokens.append(torch.ones(512, 512)[0])


def concatenation() -> None:
    predictions = torch.empty(0)
    for _ in steps():
        predictions = torch.cat([predictions, torch.ones(MIB)])


def forward_hook() -> None:
    activations = []
    model[1].register_forward_hook(
        lambda _, __, out: activations.append(out.detach().repeat(256, 1))
    )
    for _ in steps():
        pass


Transition = collections.namedtuple("Transition", "state action reward")


class Player:
    def __init__(self) -> None:
        self.replay: collections.deque[Transition] = collections.deque(maxlen=1_000_000)


def replay_buffer() -> None:
    player = Player()
    for step in steps():
        player.replay.extend(
            Transition(np.ones((84, 84, 4), np.uint8), step, 0.0) for _ in range(32)
        )


@functools.cache
def attention_mask(length: int) -> Any:
    return torch.ones(MIB + length)


def cached_function() -> None:
    for step in steps():
        attention_mask(step)


def remember(item: Any, seen: list[Any] = []) -> None:  # noqa: B006
    seen.append(item)


def default_argument() -> None:
    for _ in steps():
        remember(np.ones(MIB, np.float32))


def slow_consumer() -> None:
    uploads: queue.Queue[bytes] = queue.Queue()
    for _ in steps():
        uploads.put(os.urandom(1 << 20))


def log_buffer() -> None:
    transcript = io.BytesIO()
    for _ in steps():
        transcript.write(b"x" * (1 << 20))


def buffered_records() -> None:
    log = logging.getLogger("train")
    log.addHandler(logging.handlers.BufferingHandler(10**9))
    for _ in steps():
        log.warning("outputs %s", torch.ones(MIB))


def metric_never_reset() -> None:
    from torchmetrics.classification import MulticlassAUROC

    auroc = MulticlassAUROC(num_classes=1000)
    for _ in steps():
        auroc.update(torch.rand(256, 1000), torch.randint(1000, (256,)))


def native_library() -> None:
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    for _ in steps():
        ctypes.memset(malloc(1 << 20), 1, 1 << 20)


class Clips:
    def __len__(self) -> int:
        return 6000

    def __getitem__(self, index: int) -> Any:
        return torch.ones(MIB // 2)


class CachedClips(Clips):
    def __init__(self) -> None:
        self.cache: dict[int, Any] = {}

    def __getitem__(self, index: int) -> Any:
        if index not in self.cache:
            self.cache[index] = np.ones(MIB // 2, np.float32)
        return self.cache[index][:256].copy()


class MemoisedClips(Clips):
    @functools.lru_cache(maxsize=None)  # noqa: B019, UP033
    def decode(self, index: int) -> Any:
        return torch.ones(MIB // 2)

    def __getitem__(self, index: int) -> Any:
        return self.decode(index)[:256].clone()


class LazyClips(Clips):
    def __init__(self) -> None:
        self.frames: list[Any] = [None] * len(self)

    def __getitem__(self, index: int) -> Any:
        self.frames[index] = np.ones(MIB // 2, np.float32)
        return self.frames[index][:256].copy()


class AnnotatedClips(Clips):
    def __init__(self) -> None:
        self.annotations = [{"file": f"{n}.jpg", "box": [n, n + 1.0]} for n in range(480_000)]

    def __getitem__(self, index: int) -> Any:
        return sum(one["box"][1] for one in self.annotations[index * 240 : (index + 1) * 240])


def over(dataset: Any, **options: Any) -> Callable[[], None]:
    def train() -> None:
        for _ in steps(DataLoader(dataset(), 2, **{"num_workers": 2, **options})):
            pass

    return train


def kept_batches() -> None:
    inputs = []
    for batch in steps(DataLoader(Clips(), 2, num_workers=1)):
        inputs.append(batch)


cache_in_workers = over(CachedClips)
cache_in_spawned_worker = over(CachedClips, num_workers=1, multiprocessing_context="spawn")
cache_in_subset = over(lambda: torch.utils.data.Subset(CachedClips(), range(5000)), num_workers=0)
cached_method = over(MemoisedClips, persistent_workers=True)
slots_filled = over(LazyClips, shuffle=True)
copied_after_fork = over(AnnotatedClips)

if __name__ == "__main__":
    globals()[os.environ["BUG"]]()
