"""Runs a DataLoader over small images for some seconds. overhead.py runs it.

Usage: SECONDS rate|share. It prints the batches per second, or the percentage of the time in which
its worker ran. That does not drift with the speed of the machine.
"""

import multiprocessing
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

BATCH = 32


class Images:
    def __len__(self) -> int:
        return 1 << 30

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = torch.rand(3, 96, 96)
        return (image.flip(2) - image.mean()) / image.std(), index % 10


def seconds_run_by_worker() -> float:
    (worker,) = multiprocessing.active_children()
    return int(Path(f"/proc/{worker.pid}/schedstat").read_text().split()[0]) / 1e9


def main() -> None:
    torch.set_num_threads(1)
    batches = iter(DataLoader(Images(), BATCH, num_workers=1))
    for _ in range(10):
        next(batches)
    count, ran, began = 0, seconds_run_by_worker(), time.perf_counter()
    while (elapsed := time.perf_counter() - began) < float(sys.argv[1]):
        next(batches)
        count += 1
    share = 100 * (seconds_run_by_worker() - ran) / elapsed
    print(share if sys.argv[2] == "share" else count / elapsed)


if __name__ == "__main__":
    main()
