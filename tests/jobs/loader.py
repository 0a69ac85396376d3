"""A real DataLoader that runs until the file "go" exists. Usage: START_METHOD SHARING [spawned]"""

import os
import sys

import torch
from ranklib import mark
from torch.utils.data import DataLoader, TensorDataset


def load(rank):
    torch.multiprocessing.set_sharing_strategy(sys.argv[2])
    data = TensorDataset(torch.ones(64, 256))
    loader = DataLoader(
        data, 4, num_workers=2, multiprocessing_context=sys.argv[1], persistent_workers=True
    )
    assert sum(batch.sum() for (batch,) in loader) == 64 * 256
    mark(f"ready.{os.environ.get('NAME', rank)}")
    while not os.path.exists("go"):
        assert sum(batch.sum() for (batch,) in loader) == 64 * 256


if __name__ == "__main__":
    if "spawned" in sys.argv:
        torch.multiprocessing.spawn(load, nprocs=2)
    else:
        load(0)
