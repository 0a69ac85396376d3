"""Prints the batches per second of a DataLoader over small images. overhead.py runs it."""

import sys
import time

import torch
from torch.utils.data import DataLoader

BATCH = 32


class Images:
    def __len__(self) -> int:
        return 1 << 30

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = torch.rand(3, 96, 96)
        return (image.flip(2) - image.mean()) / image.std(), index % 10


def main() -> None:
    torch.set_num_threads(1)
    batches = iter(DataLoader(Images(), BATCH, num_workers=1))
    for _ in range(10):
        next(batches)
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < float(sys.argv[1]):
        next(batches)
        count += 1
    print(count / elapsed)


if __name__ == "__main__":
    main()
