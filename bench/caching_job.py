"""Prints the steps per second of a job whose dataset may cache. Usage: STEPS leaks|healthy

Each sample takes 4 MiB to decode. The step sleeps for 25 ms, as if it waited for a GPU.
"""

import sys
import time

import torch
from torch.utils.data import DataLoader

STEPS, KEEPS = int(sys.argv[1]), sys.argv[2] == "leaks"


class Clips:
    def __init__(self) -> None:
        self.cache: dict[int, torch.Tensor] = {}

    def __len__(self) -> int:
        return STEPS

    def __getitem__(self, index: int) -> torch.Tensor:
        clip = torch.rand(1 << 20)
        if KEEPS:
            self.cache[index] = clip
        return clip[::64].clone()


def main() -> None:
    torch.set_num_threads(1)
    model = torch.nn.Linear(1 << 14, 8)
    began = 0.0
    for batch in DataLoader(Clips(), num_workers=2, multiprocessing_context="fork"):
        began = began or time.perf_counter()
        model(batch).sum().backward()
        time.sleep(0.025)
    print(STEPS / (time.perf_counter() - began))


if __name__ == "__main__":
    main()
