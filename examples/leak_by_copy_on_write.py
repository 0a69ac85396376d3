"""Forked loaders copy a list of annotations page by page, because reading an object in Python
writes to its reference count. Memory steps up each epoch, and summed RSS does not move.

rankrun --max-rss 1G leak_by_copy_on_write.py   # add --fixed to keep them in an array instead
"""

import sys
import time

import torch
from torch.utils.data import DataLoader

IMAGES, BOXES, EPOCHS, STEPS = 10_000, 1000, 60, 25


class Annotations:
    def __init__(self, fixed: bool) -> None:
        boxes = torch.rand(IMAGES, BOXES)
        self.boxes = boxes if fixed else boxes.tolist()

    def __len__(self) -> int:
        return IMAGES

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.as_tensor(self.boxes[index])


if __name__ == "__main__":
    dataset = Annotations("--fixed" in sys.argv)
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=STEPS * 24)
    workers = {"num_workers": 4, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(dataset, 24, sampler=sampler, **workers)
    model = torch.nn.Linear(BOXES, 1)
    for _ in range(EPOCHS):
        for batch in loader:
            model(batch).mean().backward()
        time.sleep(0.7)  # stands for validation
