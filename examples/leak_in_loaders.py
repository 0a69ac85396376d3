"""Loader workers cache every sample, 2.2 GiB in all.

rankrun --max-rss 1G leak_in_loaders.py   # add --renew-loaders-at 80%, and it finishes
"""

import time

import torch
from torch.utils.data import DataLoader


class Images:
    def __init__(self) -> None:
        self.cache: dict[int, torch.Tensor] = {}

    def __len__(self) -> int:
        return 4000

    def __getitem__(self, index: int) -> torch.Tensor:
        if index not in self.cache:
            self.cache[index] = torch.rand(3, 224, 224)
        return self.cache[index][:, :32, :32]


if __name__ == "__main__":
    model = torch.nn.Conv2d(3, 8, 3)
    for batch in DataLoader(Images(), 4, num_workers=2, multiprocessing_context="fork"):
        model(batch).mean().backward()
        time.sleep(0.05)  # stands for the rest of a step
