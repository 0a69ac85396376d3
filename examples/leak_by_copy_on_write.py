"""Forked loaders copy a list of annotations page by page, because reading an object in Python
writes to its reference count. Memory steps up each epoch, and summed RSS does not move.

rankrun --max-rss 1G leak_by_copy_on_write.py   # add --renew-loaders-at 80%, and it finishes

Give the script --fixed to keep them in an array instead.
"""

import itertools
import sys
import time
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader

IMAGES, BOXES, EPOCHS, STEPS = 10_000, 1000, 80, 20


class Annotations:
    def __init__(self, fixed: bool) -> None:
        boxes = torch.rand(IMAGES, BOXES)
        self.boxes = boxes if fixed else boxes.tolist()

    def __len__(self) -> int:
        return IMAGES

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.as_tensor(self.boxes[index])


class ShortEpochs:
    """Each epoch goes on through the shuffled images from where the last one stopped."""

    def __init__(self) -> None:
        self.order = itertools.cycle(torch.randperm(IMAGES).tolist())

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self.order, STEPS * 24)


if __name__ == "__main__":
    dataset = Annotations("--fixed" in sys.argv)
    workers = {"num_workers": 4, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(dataset, 24, sampler=ShortEpochs(), **workers)
    model = torch.nn.Linear(BOXES, 1)
    for _ in range(EPOCHS):
        for batch in loader:
            model(batch).mean().backward()
        time.sleep(0.7)  # stands for validation
