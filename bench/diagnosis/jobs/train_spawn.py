"""The same DDP job, starting its own ranks with mp.spawn as PyTorch's tutorial does."""

import os
from datetime import timedelta

import common
import torch.distributed as dist
import torch.multiprocessing as mp
import train_ddp


def train(rank: int) -> None:
    options = common.options()
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
    timeout = timedelta(seconds=options.timeout)
    dist.init_process_group("gloo", rank=rank, world_size=options.ranks, timeout=timeout)
    train_ddp.train_in_group(rank)


def worker(rank: int) -> None:
    common.run(train, rank)


if __name__ == "__main__":
    mp.spawn(worker, nprocs=common.options().ranks)
